"""Says which definition a job runs, where a notebook has had more than one."""

import os
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from notebook_slurm.payload import cell_sources, code_copy
from notebook_slurm.payload.packing import Definition


def _codes(definition: Definition) -> list[types.CodeType]:
    """Return the code that was written in the definition, which leaves out a dataclass's generated methods."""
    members = vars(definition).values() if isinstance(definition, type) else [definition]
    codes = (member.__code__ for member in members if isinstance(member, types.FunctionType))
    return [code for code in codes if code.co_qualname.startswith(definition.__qualname__)]


def _is_superseded(definition: Definition) -> bool:
    current = getattr(sys.modules.get(definition.__module__), definition.__qualname__, definition)
    return isinstance(definition, type) and isinstance(current, type) and current is not definition


def _name_and_cell(definition: Definition) -> str:
    codes = _codes(definition)
    if not codes:
        return definition.__name__
    return f"{definition.__name__} ({cell_sources.label(codes[0].co_filename).strip('<>')})"


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _edited_file(definition: Definition) -> str | None:
    """Return its file, if that was edited while this process ran and may no longer say what it did."""
    if definition.__module__ == "__main__" or not code_copy.is_users_module(definition.__module__):
        return None
    file = Path(sys.modules[definition.__module__].__file__ or "")
    if file.suffix != ".py" or not file.exists() or file.stat().st_mtime < psutil.Process().create_time():
        return None
    if "IPython.extensions.autoreload" in sys.modules:
        return os.path.relpath(file)
    try:
        on_disk = set(_nested(compile(file.read_bytes(), file, "exec", dont_inherit=True)))
    except SyntaxError:
        on_disk = set()
    return None if on_disk.issuperset(_codes(definition)) else os.path.relpath(file)


def notices(by_value: Iterable[Definition], by_name: Iterable[Definition]) -> Iterator[str]:
    """Yield a sentence for each way in which the job's code may not be what the user expects."""
    if earlier := dict.fromkeys(map(_name_and_cell, filter(_is_superseded, by_value))):
        yield (
            f"The job runs the earlier definition of {', '.join(earlier)}, which your objects were made from."
            " Make them again to use the new one."
        )
    if files := dict.fromkeys(filter(None, map(_edited_file, by_name))):
        yield f"The job runs {', '.join(files)} as saved now, with the edits made since this kernel started."
