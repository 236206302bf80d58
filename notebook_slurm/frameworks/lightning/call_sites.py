"""Tells a cell's fits apart by where they are called, and not by their order: a cell may skip what it has finished."""

import ast
import functools
import inspect
import linecache
import traceback
import types
from collections.abc import Iterator

from notebook_slurm.payload import code_copy
from notebook_slurm.resume import verify

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@functools.cache
def _tree(file_name: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file_name)))
    except SyntaxError:  # the job may have only some lines of a notebook's cell
        return ast.Module([], [])


def _loop_variables(frame: types.FrameType, line: int) -> Iterator[object]:
    for node in ast.walk(_tree(frame.f_code.co_filename)):
        if isinstance(node, (ast.For, *_COMPREHENSIONS)) and node.lineno <= line <= (node.end_lineno or 0):
            for loop in [node] if isinstance(node, ast.For) else node.generators:
                names = (each.id for each in ast.walk(loop.target) if isinstance(each, ast.Name))
                # The state of a model or a loader goes on changing, so only its class counts.
                values = (frame.f_locals.get(name) for name in names)
                yield from (type(each).__name__ if hasattr(each, "__dict__") else each for each in values)


def _is_users(frame: types.FrameType) -> bool:
    is_entry_point = frame.f_globals.get("__package__") == "notebook_slurm.runtime"  # a __main__ too
    return code_copy.is_users_module(frame.f_globals.get("__name__", "")) and not is_entry_point


def of_caller() -> str:
    """Return a hash of the user's lines on the stack, and of the variables of the `for` loops around them."""
    frames = traceback.walk_stack(inspect.currentframe())
    return verify.digest([[line, *_loop_variables(frame, line)] for frame, line in frames if _is_users(frame)])
