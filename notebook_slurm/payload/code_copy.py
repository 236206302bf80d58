"""Copies the user's own modules, so that every attempt runs the code as it was submitted."""

import functools
import os
import re
import site
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import machinery, util
from pathlib import Path

_IMPORT = re.compile(r"(?:^|[:;])\s*(?:from\s+(\w+)[\w.]*\s+import\b|import\s+([\w., ]+))", re.MULTILINE)
_NOT_COPIED = {"__main__", "__mp_main__", "notebook_slurm", "sitecustomize", "usercustomize"}


@functools.cache
def _installed_prefixes() -> tuple[str, ...]:
    paths = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.join(path, "") for path in paths)


@functools.cache
def is_local(path: str) -> bool:
    """Return whether the path is neither part of Python nor installed. An editable install counts as local."""
    installed = os.path.join(path, "").startswith(_installed_prefixes())
    return not installed and not re.search(r"/(site|dist)-packages(/|$)|\.zip$", path)


def _places(spec: machinery.ModuleSpec | None) -> list[Path]:
    """Return a top-level module's file, or its package's folders, if they are local."""
    if spec is None or spec.name in _NOT_COPIED:
        return []
    places = list(spec.submodule_search_locations or [])
    if not places and spec.has_location and spec.origin:
        places = [spec.origin]
    return [Path(place).absolute() for place in map(str, places) if is_local(place) and os.path.exists(place)]


def _find(name: str, search_first: list[str]) -> machinery.ModuleSpec | None:
    """Return where a top-level module would be imported from, without importing it."""
    if search_first and name not in sys.stdlib_module_names:
        spec = machinery.PathFinder.find_spec(name, search_first)
        # A folder with no __init__.py gives way to an installed package of the same name.
        if spec and (spec.has_location or not util.find_spec(name)):
            return spec
    if name in sys.modules:
        return getattr(sys.modules[name], "__dict__", {}).get("__spec__")
    return util.find_spec(name)


def is_users_module(name: str) -> bool:
    """Return whether an imported module is the notebook itself or one of the user's files."""
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    if name.split(".")[0] in _NOT_COPIED:
        return name == "__main__"
    return isinstance(file, str) and os.path.isabs(file) and is_local(file)


def is_users_package(name: str) -> bool:
    """Return whether a module, imported or not, belongs to one of the user's files or packages."""
    return bool(_places(_find(name.partition(".")[0], [])))


def import_paths() -> list[str]:
    """Return the local folders on `sys.path`, as absolute paths."""
    return list(dict.fromkeys(path for path in map(os.path.abspath, sys.path) if is_local(path)))


def _holds_code(folder: Path, imported: set[Path]) -> bool:
    return folder in imported or (folder / "__init__.py").exists()


def _copy(source: Path, target: Path, imported: set[Path]) -> Iterator[str]:
    """Copy code and yield its text. Whatever lies beside it may be a data set, and only gets a link."""
    adds_to_a_copied_folder = source.is_dir() and not target.is_symlink()  # a namespace package has several
    if os.path.lexists(target) and not adds_to_a_copied_folder:
        return
    if source.is_dir() and source.name.partition(".")[0].isidentifier() and _holds_code(source, imported):
        target.mkdir(exist_ok=True)
        for entry in source.iterdir():
            if entry.name != "__pycache__" and not entry.name.startswith("."):
                yield from _copy(entry, target / entry.name, imported)
    elif source.suffix in (".py", ".so") and source.is_file():
        target.write_bytes(content := source.read_bytes())
        if source.suffix == ".py":
            yield content.decode(errors="replace")
    else:
        target.symlink_to(source)


def _imported_names(source: str) -> Iterator[str]:
    for package, listed in _IMPORT.findall("\n".join(line for line in source.splitlines() if "import" in line)):
        for item in [package] if package else listed.split(","):
            if (name := re.split(r"[. ]", item.strip())[0]).isidentifier():
                yield name


def take(code: Path, source: str, script_folder: Path | None = None) -> dict[str, str]:
    """Copy the local modules that are imported here or named in `source`, and those that they name.

    Return where each came from.
    """
    modules = dict(sys.modules)
    files = (getattr(module, "__dict__", {}).get("__file__") for module in modules.values())
    folders = set(map(Path, {os.path.dirname(file) for file in files if isinstance(file, str) and is_local(file)}))
    imported = folders.union(*(folder.parents for folder in folders))
    waiting = set(_imported_names(source))
    if script_folder is None:
        waiting |= {name for name in modules if "." not in name}
    origins: dict[str, str] = {}
    seen = set(_NOT_COPIED)
    while waiting := waiting - seen:
        name = waiting.pop()
        seen.add(name)
        for place in _places(_find(name, [str(script_folder)] if script_folder else [])):
            entry = name if place.is_dir() else name + place.name.removeprefix(place.name.partition(".")[0])
            origins.setdefault(entry, str(place))
            for text in _copy(place, code / entry, imported | {place}):
                waiting.update(_imported_names(text))
    return origins


def install(code: Path, origins: dict[str, str], paths: Iterable[str]) -> None:
    """Make the job import from the copy first. `__file__` still names the original, beside its data."""

    class Loader(machinery.SourceFileLoader):
        def exec_module(self, module: types.ModuleType) -> None:
            entry, *inner = Path(self.path).relative_to(code).parts
            module.__file__ = os.path.join(origins[entry], *inner)
            super().exec_module(module)

    find_files = machinery.FileFinder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES), (Loader, machinery.SOURCE_SUFFIXES)
    )

    def find_in_copy(path: str) -> object:
        if not Path(path).is_relative_to(code):
            raise ImportError(path)
        return find_files(path)

    sys.path_hooks.insert(0, find_in_copy)  # type: ignore[arg-type]
    sys.path.insert(0, str(code))
    sys.path += [path for path in paths if path not in sys.path]


@contextmanager
def borrowed(code: Path) -> Iterator[None]:
    """Let a kernel import from the copy within the block. Later imports find the user's files again."""
    before = set(sys.modules)
    sys.path.insert(0, str(code))
    try:
        yield
    finally:
        sys.path.remove(str(code))
        for name in set(sys.modules) - before:
            if os.path.lexists(code / name.split(".")[0]) or (code / f"{name}.py").exists():
                del sys.modules[name]
