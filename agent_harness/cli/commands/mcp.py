"""`mcp`: the harness's tools for an agent, over the Model Context Protocol."""

import argparse

from agent_harness import extras


def mcp(args: argparse.Namespace) -> None:
    extras.require("mcp", "`mcp`")
    from agent_harness.cli.mcp_server import serve
    from agent_harness.workflow.custody import enclosing
    from agent_harness.workflow.run import Run

    folder = args.folder or enclosing()
    serve(folder and Run(folder).path.resolve())
