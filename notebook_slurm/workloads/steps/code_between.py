"""Tells from the user's source that nothing looks at the end of a `job.steps` loop, so that it need not be kept.

A later attempt runs the work from the top, and with it the code between the loops. If that code validates, saves a file
or stops early, it must see the state that it saw the first time. So an end is let go only in this shape:

    for epoch in range(...):
        for step in job.steps(..., schedule=schedule):
            ...
        schedule.step()

Beside the loop there may be only calls of `print` and of a few methods of the named objects, which do not use any
variable but the epoch. Any other shape, and source that cannot be found, keeps the end.
"""

import ast
import functools
import linecache
import textwrap
from types import CodeType, FrameType
from typing import NamedTuple, TypeGuard

# What these change is the object's own state, which the next loop restores.
_HARMLESS_METHODS = {"step", "train", "eval", "zero_grad", "set_epoch"}
_WITHOUT_EFFECT = (ast.Constant, ast.Name, ast.Attribute, ast.BinOp, ast.UnaryOp, ast.JoinedStr, ast.FormattedValue)


class _EpochLoop(NamedTuple):
    variable: str
    epochs: str  # the source of its `range(...)`


def _is_call_of(node: ast.AST, name: str) -> TypeGuard[ast.Call]:
    return isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == name


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _parts(expressions: list[ast.expr]) -> list[ast.expr]:
    return [node for expression in expressions for node in ast.walk(expression) if isinstance(node, ast.expr)]


def _only_reads(expressions: list[ast.expr]) -> bool:
    return all(isinstance(node, _WITHOUT_EFFECT) or _is_call_of(node, "len") for node in _parts(expressions))


def _is_harmless(statement: ast.stmt, variable: str, steps_call: ast.Call) -> bool:
    if not (isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call)):
        return False
    names = {node.id for node in _parts(_arguments(call)) if isinstance(node, ast.Name)}
    if not _only_reads(_arguments(call)) or not names <= {variable}:
        return False
    if isinstance(call.func, ast.Attribute):
        named_objects = {ast.unparse(keyword.value) for keyword in steps_call.keywords}
        return call.func.attr in _HARMLESS_METHODS and ast.unparse(call.func.value) in named_objects
    return _is_call_of(call, "print")


def _steps_call_in(outer: ast.For, variable: str) -> ast.Call | None:
    """Return the call of `job.steps` if the outer loop has the shape that this module's docstring shows."""
    inner_loops = [each for each in outer.body if isinstance(each, ast.For)]
    if len(inner_loops) != 1 or not _is_call_of(call := (inner := inner_loops[0]).iter, "steps") or inner.orelse:
        return None
    may_leave = any(isinstance(node, ast.Return | ast.Yield | ast.YieldFrom) for node in ast.walk(inner))
    others = [each for each in outer.body if each is not inner]
    are_harmless = all(_is_harmless(each, variable, call) for each in others)
    return call if are_harmless and not may_leave and _only_reads(_arguments(call)) else None


def _parse_source_of(code: CodeType) -> ast.Module:
    """Parse this code's own lines, which are all that a job has of a cell. They keep their numbers."""
    last = max(end or 0 for _, end, _, _ in code.co_positions())
    source = textwrap.dedent("".join(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : last]))
    return ast.increment_lineno(ast.parse(source), code.co_firstlineno - 1)


@functools.cache
def _epoch_loop_around(code: CodeType, line: int) -> _EpochLoop | None:
    try:
        tree = _parse_source_of(code)
    except SyntaxError:  # the lines are not what was compiled
        return None
    for outer in ast.walk(tree):
        if not (isinstance(outer, ast.For) and isinstance(outer.target, ast.Name) and _is_call_of(outer.iter, "range")):
            continue
        call = _steps_call_in(outer, outer.target.id)
        if call and call.lineno <= line <= (call.end_lineno or call.lineno) and _only_reads(_arguments(outer.iter)):
            return _EpochLoop(outer.target.id, ast.unparse(outer.iter))
    return None


def will_ignore_end(caller: FrameType) -> bool:
    """Return True only if the loop that `caller` is beginning will be followed by another, with nothing in between."""
    loop = _epoch_loop_around(caller.f_code, caller.f_lineno)
    if loop is None:
        return False
    variables = {**caller.f_globals, **caller.f_locals}
    try:
        return variables[loop.variable] in eval(loop.epochs, variables)[:-1]
    except Exception:  # a variable of the range has changed since the outer loop began
        return False
