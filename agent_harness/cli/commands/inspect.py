"""`agent-harness inspect`: what a kernel compiles to."""

import argparse

from agent_harness.bench.transport.choice import settle
from agent_harness.cli.destination import run_target
from agent_harness.cli.output import print_json
from agent_harness.cli.values import FORMS
from agent_harness.compiler import compile
from agent_harness.compiler.target import at_hand
from agent_harness.errors import HarnessError
from agent_harness.messages import joined, msg
from agent_harness.plan.summary import describe, listing, summary
from agent_harness.task import load_task


def run(args: argparse.Namespace) -> None:
    task = load_task(args.task)
    shape = {**task.timed[0], **(args.shape or {})}
    task.buffers(shape)  # refuses sizes that the task does not have
    kernel, chosen = settle(task, args.kernel, {"arch": args.arch}, at_hand(), run_target())
    plan = compile(kernel, shape, arch=chosen["arch"], sms=chosen["sms"], knobs=args.knobs)
    if args.json:
        modules = [
            {form: getattr(module, form) for form in args.show or FORMS}
            | {"ptx_lines": {number: [vars(at) for at in stack] for number, stack in module.lines.items()}}
            for module in plan.modules
        ]
        print_json({"shape": shape, **summary(plan), "modules": modules})
        return
    forms = args.show or ([] if args.line is None else FORMS)
    listings = [(form, listing(module, form, args.line)) for form in forms for module in plan.modules]
    if forms and not any(text for _, text in listings):
        why = msg("no {forms} comes from line {line}")
        if args.line is None:
            why = msg("no {forms} comes from this kernel")
        raise HarnessError(why.format(forms=joined(forms, msg(" or ")), line=args.line))
    print(describe(plan))
    heading = msg("{form}, each line after the number of the source line that it comes from")
    for form, text in listings:
        if text:
            print("", heading.format(form=form.upper()), text, sep="\n")
    if not forms:
        hint = msg("For the code, add --show ir, --show cuda or --show ptx, or --line N for one source line.")
        print(f"\n{hint}")
