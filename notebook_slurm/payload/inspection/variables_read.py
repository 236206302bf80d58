"""Which of the notebook's variables a cell reads before it has assigned them."""

import ast
import dis
import re
import types
from collections.abc import Iterable, Iterator

_STORES = ("STORE_NAME", "STORE_GLOBAL")
_TAKES_CODE = re.compile(r"get_ipython\(\)\.\w*magic|eval|exec|(globals|locals|vars)\(\)\.get")
_TAKES_NAMES = re.compile(rf"{_TAKES_CODE.pattern}|get_ipython\(\)\.\w+|.*\.(query|eval)", re.DOTALL)
_INTERPOLATED = re.compile(r"[$@]\w+|\{[^{}]*\}")


def _compiled(node: ast.stmt | ast.expr) -> types.CodeType:
    if isinstance(node, ast.expr):
        node = ast.copy_location(ast.Expr(ast.copy_location(ast.Tuple([node], ast.Load()), node)), node)
    return compile(ast.Module([node], []), "", "exec", dont_inherit=True)


def _loads(code: types.CodeType, into_functions: bool = True) -> Iterator[str]:
    """Yield the global names that the code reads. Its bytecode tells, as the compiler has settled which are local."""
    stored: set[str] = set()
    for each in dis.get_instructions(code):
        if each.opname in ("LOAD_NAME", "LOAD_GLOBAL", "DELETE_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            if each.argval not in stored:
                yield each.argval
        elif each.opname == "STORE_NAME":
            stored.add(each.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType) and into_functions:
            yield from _loads(constant)


def _in_strings(node: ast.AST) -> Iterator[str]:
    """Yield the names within strings, as in `%time f(x)`, `!ls $folder`, `eval("x")` and `table.query("@limit")`."""
    for call in ast.walk(node):
        if isinstance(call, ast.Call) and _TAKES_NAMES.fullmatch(callee := ast.unparse(call.func)):
            text = " ".join(str(each.value) for each in call.args if isinstance(each, ast.Constant))
            code = text if _TAKES_CODE.fullmatch(callee) else " ".join(_INTERPOLATED.findall(text))
            yield from re.findall(r"(?<![.\w])[^\W\d]\w*", code)


class _Reader:
    """Follows a cell's statements in order, and collects the names that are read before they are assigned."""

    def __init__(self) -> None:
        self.found: dict[str, None] = {}
        self._later: dict[str, set[str]] = {}  # what a function or class reads once it is used

    def read(self, names: Iterable[str], assigned: set[str]) -> None:
        for name in names:
            if name not in assigned:
                self.found[name] = None
            self.read(sorted(self._later.pop(name, ())), assigned)

    def finish(self, assigned: set[str]) -> None:
        self.read(list(self._later), assigned | set(self._later))

    def _simple(self, node: ast.stmt | ast.expr | None, assigned: set[str]) -> set[str]:
        if node is None or isinstance(node, ast.Break | ast.Continue):
            return assigned
        code = _compiled(node)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            self.read(_loads(code, into_functions=False), assigned)
            bodies = (
                each for each in code.co_consts if isinstance(each, types.CodeType) and isinstance(node, ast.ClassDef)
            )
            self.read((name for body in bodies for name in _loads(body, into_functions=False)), assigned)
            self._later[node.name] = set(_loads(code))
        else:
            self.read([*_loads(code), *_in_strings(node)], assigned)
        return assigned | {each.argval for each in dis.get_instructions(code) if each.opname in _STORES}

    def _bind(self, target: ast.expr | None, assigned: set[str]) -> set[str]:
        if target is None:
            return assigned
        return self._simple(ast.fix_missing_locations(ast.Assign([target], ast.Constant(None), lineno=1)), assigned)

    def block(self, statements: list[ast.stmt], assigned: set[str]) -> set[str]:
        """Follow the statements, and return the names that are certain to be assigned after them."""
        for node in statements:
            if isinstance(node, ast.If):
                assigned = self._simple(node.test, assigned)
                assigned = self.block(node.body, assigned) & self.block(node.orelse, assigned)
            elif isinstance(node, ast.For | ast.While):  # its body may never run
                assigned = self._simple(node.iter if isinstance(node, ast.For) else node.test, assigned)
                self.block(node.body, self._bind(getattr(node, "target", None), assigned))
                self.block(node.orelse, assigned)
            elif isinstance(node, ast.With):
                for item in node.items:
                    assigned = self._bind(item.optional_vars, self._simple(item.context_expr, assigned))
                assigned = self.block(node.body, assigned)
            elif isinstance(node, ast.Try | ast.TryStar):
                ways = [self.block(node.body + node.orelse, assigned)]
                for handler in node.handlers:
                    ways.append(self.block(handler.body, self._simple(handler.type, assigned) | {handler.name or ""}))
                assigned = set.intersection(*ways) | self.block(node.finalbody, assigned)
            elif isinstance(node, ast.Match):
                assigned = self._simple(node.subject, assigned)
                for case in node.cases:
                    self.read((each.id for each in ast.walk(case.pattern) if isinstance(each, ast.Name)), assigned)
                    self.block(case.body, self._simple(case.guard, assigned))
            else:
                assigned = self._simple(node, assigned)
        return assigned


def before_assigning(tree: ast.Module, then: Iterable[str] = ()) -> list[str]:
    """Return the names that the cell reads before it assigns them. The names in `then` are read at its end."""
    reader = _Reader()
    assigned = reader.block(tree.body, set())
    reader.read(then, assigned)
    reader.finish(assigned)
    return list(reader.found)
