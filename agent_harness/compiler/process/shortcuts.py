"""Changes that make TVM quicker in the compilers' server, and leave the code that it generates as it is.

They reach into TVM's private parts, which is safe only because pyproject.toml pins its version.
"""

import inspect
import sys
import traceback
import types
from functools import cache
from typing import Any

_UNUSED = ("torch", "cuda")  # nothing is launched here


class WithoutUnusedImports:
    """TVM and Triton's launcher import these if they can. A kernel file that wants one still gets it."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name in _UNUSED:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
            importer = next(frame for frame in frames if "importlib" not in frame.f_code.co_filename)
            package = str(importer.f_globals.get("__name__")).partition(".")[0]
            if package in ("tvm", "tvm_ffi") or importer.f_code.co_name == "dynamic_func":
                raise ModuleNotFoundError(name)


def frame_without_text(frame: Any, context: int = 1) -> inspect.Traceback:
    """For `inspect.getframeinfo`, which finds a frame's text by resolving the path of every module."""
    return inspect.Traceback(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name, None, None)


def hurry_tvmscript() -> None:
    from tvm import ir, runtime
    from tvm.script.parser.core import diagnostics, doc, evaluator

    # Its classes are abstract ones, for which `isinstance` searches all subclasses. None is a virtual one.
    metaclass: Any = type(runtime.Object)
    metaclass.__instancecheck__, metaclass.__subclasscheck__ = type.__instancecheck__, type.__subclasscheck__

    # It converts each expression's syntax tree there and back, and asks these two about every node.
    atoms = {type(None), type(...), bool, int, float, complex, str, bytes}
    doc._is_atomic_type = lambda node: type(node) in atoms
    doc._get_registry_entry = cache(doc._get_registry_entry)
    doc.parse = cache(doc.parse)  # it parses an inline function again at each call

    evaluate, visit, read = evaluator._eval_expr, evaluator.ExprEvaluator._visit, diagnostics.Source.__init__
    leaves = (doc.Name, doc.Constant, doc.expr_context, doc.operator, doc.unaryop, doc.cmpop)

    def evaluate_names_directly(node: Any, values: Any) -> Any:
        """It compiles even a name or a number to bytecode."""
        if type(node) is doc.Constant:
            return node.value
        if type(node) is doc.Name and node.id in values:
            return values[node.id]
        if type(node) is doc.Attribute and type(node.value) is doc.Name and node.value.id in values:
            return getattr(values[node.value.id], node.attr)
        return evaluate(node, values)

    def visit_leaves_directly(self: Any, node: Any) -> Any:
        """They make no IR, so they need no source span."""
        return self._visit_node(node) if isinstance(node, leaves) else visit(self, node)

    sources: dict[tuple[str, types.CodeType], dict[str, Any]] = {}

    def read_once(self: Any, program: Any) -> None:
        """Each tile primitive defines functions, and their text is sought anew each time."""
        if not inspect.isfunction(program) or hasattr(program, "__wrapped__"):
            read(self, program)
        elif (key := (program.__code__.co_filename, program.__code__)) in sources:
            vars(self).update(sources[key])
        else:
            read(self, program)
            sources[key] = dict(vars(self))

    texts: dict[str, str] = {}

    def print_once(self: Any) -> str:
        """The code generator reads each modifier of each instruction by printing it."""
        if self.value not in texts:
            texts[self.value] = repr(self)
        return texts[self.value]

    evaluator._eval_expr, evaluator.ExprEvaluator._visit = evaluate_names_directly, visit_leaves_directly
    diagnostics.Source.__init__, ir.StringImm.__str__ = read_once, print_once
