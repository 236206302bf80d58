"""Opens a payload that another minor version of Python wrote, so that a run's results outlive an upgrade.

Cells travel as bytecode, which crashes any other version. Their source lines lie beside it, so each function is
compiled again from those. One whose source is missing still loads, and raises an error if it is called.
"""

import __future__

import ast
import dataclasses
import dis
import importlib.util
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from notebook_slurm.private import python

_WITHOUT_SOURCE = "<compiled by another Python>"
_DATACLASS_OPTIONS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")
_FIELD_OPTIONS = ("default", "default_factory", "init", "repr", "hash", "compare", "kw_only")


class _Code(NamedTuple):
    """The arguments of `types.CodeType`, which are the same from Python 3.11 on."""

    argcount: int
    posonlyargcount: int
    kwonlyargcount: int
    nlocals: int
    stacksize: int
    flags: int
    bytecode: bytes
    constants: tuple[object, ...]
    names: tuple[str, ...]
    varnames: tuple[str, ...]
    filename: str
    name: str
    qualname: str
    firstlineno: int
    linetable: bytes
    exceptiontable: bytes
    freevars: tuple[str, ...]
    cellvars: tuple[str, ...]


def _last_code_in(code: types.CodeType) -> types.CodeType:
    return [each for each in code.co_consts if isinstance(each, types.CodeType)][-1]


def _compile_in_its_place(node: ast.stmt, old: _Code) -> types.CodeType:
    """Compile one function, inside a function that holds its free variables and a class that has its class's name."""
    parts = old.qualname.split(".")
    classes = [name for name, following in itertools.pairwise(parts) if "<locals>" not in (name, following)]
    is_global = old.name.isidentifier() and old.name not in old.freevars
    frame = ast.parse(
        f"class {classes[-1] if classes else '_'}:\n"
        f"  def outer({', '.join(old.freevars)}):\n"
        f"    {f'global {old.name}' if is_global else 'pass'}"
    )
    next(each for each in ast.walk(frame) if isinstance(each, ast.FunctionDef)).body.append(node)
    flags = old.flags & __future__.annotations.compiler_flag
    outer = _last_code_in(_last_code_in(compile(frame, old.filename, "exec", flags, dont_inherit=True)))
    return _last_code_in(outer).replace(co_qualname=old.qualname)


def _spans(old: _Code) -> list[tuple[int, int, int, int]]:
    """Return the first line, last line, first column and last column of the source of each instruction."""
    # The table of positions has had one format since Python 3.11, so it can be read beside harmless bytecode.
    filler = bytes([dis.opmap["NOP"], 0]) * (len(old.bytecode) // 2)
    code = _spans.__code__.replace(co_code=filler, co_linetable=old.linetable, co_firstlineno=old.firstlineno)
    return [(line, last or line, start or 0, end or 0) for line, last, start, end in code.co_positions() if line]


def _lambda_in(block: bytes, old: _Code) -> ast.stmt | None:
    """Return the lambda, cut out by where its body lies. It may stand within a statement, or beside another."""
    body = [span for span in _spans(old) if span[3]]
    if not body:
        return None
    lines = block.splitlines(keepends=True)
    first_line, start = min((line, start) for line, _, start, _ in body)
    last_line, end = max((line, end) for _, line, _, end in body)
    start += sum(map(len, lines[: first_line - old.firstlineno]))
    end += sum(map(len, lines[: last_line - old.firstlineno]))
    text = block[block.rfind(b"lambda", 0, start) : end].decode()
    text += ")" * max(text.count("(") - text.count(")"), 0)  # brackets around the body belong to no instruction
    statement = ast.increment_lineno(ast.parse(f"({text})"), old.firstlineno - 1).body[0]
    return statement if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Lambda) else None


def _source_of(old: _Code, lines: list[str]) -> ast.stmt | None:
    """Return the function's definition, parsed from its cell's lines, or None if it is not there."""
    if "_tuple_new" in old.names:  # a named tuple's constructor, which Python writes itself
        fields = "".join(f"{name}, " for name in old.varnames[1:])
        return ast.parse(f"def __new__(_cls, {fields}): return _tuple_new(_cls, ({fields}))").body[0]
    block = "".join(lines[old.firstlineno - 1 : max((span[1] for span in _spans(old)), default=0)])
    if old.name == "<lambda>":
        return _lambda_in(block.encode(), old)  # columns count bytes
    if block.rstrip().endswith(":"):  # its body is a docstring, which belongs to no instruction either
        block = f"{block.rstrip()} pass"
    is_indented = block[:1].isspace()
    tree = ast.parse(f"if True:\n{block}" if is_indented else block)
    ast.increment_lineno(tree, old.firstlineno - 1 - is_indented)
    definitions = (each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef))
    return next((each for each in definitions if each.name == old.name), None)


def _raising(old: _Code) -> types.CodeType:
    """Return code that takes the place of a function without source, and says so when it is called."""
    message = (
        f"{old.qualname} was compiled by another version of Python, and the run does not hold its source."
        " Define the model again and pass it to run.load, or use a kernel of the version that submitted the run."
    )
    source = f"def missing(*args, **kwargs):\n  raise RuntimeError({message!r})\n  [{', '.join(old.freevars)}]"
    about = old._replace(filename=_WITHOUT_SOURCE, name="missing", qualname="missing")
    return _compile_in_its_place(ast.parse(source).body[0], about)


class Recompiler:
    """Takes the place of `types.CodeType` while such a payload is unpickled."""

    def __init__(self, sources: Mapping[str, list[str]]) -> None:
        self._sources = sources

    def __call__(self, *arguments: object) -> types.CodeType:
        old = _Code._make(arguments)
        with suppress(SyntaxError):  # only some of its lines were kept
            if node := _source_of(old, self._sources.get(old.filename, [])):
                new = _compile_in_its_place(node, old)
                if (new.co_freevars, new.co_argcount) == (old.freevars, old.argcount):
                    return new
        return _raising(old)


class AnyField(dataclasses.Field):  # type: ignore[type-arg]
    """A dataclass's field, with room for the attributes that other versions of Python give one."""

    doc = None


@dataclasses.dataclass
class _Example:
    """Any dataclass."""


DATACLASS_OPTIONS_TYPE = type(vars(_Example)["__dataclass_params__"])


class AnyOptions:
    """A dataclass's options, of which each version of Python has more. These are the newer ones' defaults."""

    match_args, kw_only, slots, weakref_slot = True, False, False, False


class Inert:
    """Takes the place of an object that only describes others, such as an annotation, where it cannot be loaded."""

    def __init__(self, *_: object, **__: object) -> None:
        """Accept whatever the real one would have been made from."""

    def __setstate__(self, state: object) -> None:
        """Ignore the real one's state."""

    def __call__(self) -> None:
        """`typing` wants its arguments to be callable."""


def missing(module: str, name: str) -> Callable[..., None]:
    """Return what stands for a name that only the other Python's standard library has."""

    def raise_error(*_: object, **__: object) -> None:
        raise RuntimeError(f"This run's code uses {module}.{name}, which this version of Python lacks.")

    return raise_error


def is_standard(module: str) -> bool:
    """Return whether the module is of the standard library. Every annotated class of 3.14 may name annotationlib."""
    return module.partition(".")[0] in {*sys.stdlib_module_names, "annotationlib"}


def import_module(name: str) -> types.ModuleType:
    """Import a module. One that only the other Python has is empty here, so code fails only if it uses that."""
    is_missing = is_standard(name) and importlib.util.find_spec(name.partition(".")[0]) is None
    return types.ModuleType(name) if is_missing else importlib.import_module(name)


def subscript(owner: Any, item: object) -> object:
    """Return `owner[item]`, as in `Optional[int]`, or Any if this version of `typing` does not accept it."""
    try:
        return owner[item]
    except TypeError:
        return Any


def _has_no_source(method: object) -> bool:
    return isinstance(method, types.FunctionType) and inspect.unwrap(method).__code__.co_filename == _WITHOUT_SOURCE


def _field_like(loaded: "dataclasses.Field[object]") -> object:
    # An option that was not given holds a copy of MISSING by now, which `field` would take for a value.
    options = {name: getattr(loaded, name) for name in _FIELD_OPTIONS}
    return dataclasses.field(
        **{name: each for name, each in options.items() if type(each) is not type(dataclasses.MISSING)}
    )


def restore_dataclass_methods(kind: type) -> None:
    """Have this Python write `__init__`, `__eq__` and the others that `@dataclass` wrote in the other one."""
    if "__dataclass_fields__" not in vars(kind):
        return
    # By what each field turned out to be, since its annotation may be a string such as "ClassVar[int]".
    fields = [
        (each.name, dataclasses.InitVar if python.is_init_var(each) else object, _field_like(each))
        for each in vars(kind)["__dataclass_fields__"].values()
        if python.is_init_var(each) or each in dataclasses.fields(kind)
    ]
    options = {name: getattr(vars(kind)["__dataclass_params__"], name) for name in _DATACLASS_OPTIONS}
    hook = {"__post_init__": None} if hasattr(kind, "__post_init__") else {}
    twin = dataclasses.make_dataclass(kind.__name__, fields, namespace=hook, **options)
    for name, method in list(vars(kind).items()):
        if _has_no_source(method) and name.startswith("__") and vars(twin).get(name):
            setattr(kind, name, vars(twin)[name])
