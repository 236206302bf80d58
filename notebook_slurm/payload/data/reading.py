"""Finds a payload's data files, checks them, and maps them copy-on-write."""

import mmap
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import xxhash

from notebook_slurm.errors import UsageError
from notebook_slurm.payload.data import files, stamps
from notebook_slurm.payload.data.files import Place
from notebook_slurm.store.folder import RunFolder, require_private
from notebook_slurm.store.history import StoredHistory


class Damaged(UsageError):
    """The payload or one of its data files is missing, or is not as it was written."""

    def __init__(self, what: object, why: object) -> None:
        super().__init__(f"{what} is missing or damaged ({why}), so the work has to be submitted again.")


def _map(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    # Random reads of a map are slow on NFS and Lustre, so it is read ahead when it fits.
    if len(mapped) < os.sysconf("SC_AVPHYS_PAGES") * mmap.PAGESIZE // 2:
        mapped.madvise(mmap.MADV_WILLNEED)
    return mapped


def _directories(folder: RunFolder) -> Iterator[Path]:
    """Yield each directory that may hold the run's data files."""
    yield folder.data
    yield files.links_folder(folder)
    # A run that has no links of its own may have been moved out of the root that it was submitted to.
    history = StoredHistory(folder)
    for root in {each.options["root"] for each in history.submissions.values() if "root" in each.options}:
        yield Path(history.spec.cwd, os.path.expanduser(os.path.expandvars(root)), folder.data.name)


def _name_by_content(path: Path, pieces: list[tuple[int, int]]) -> str:
    content = memoryview(_map(path))
    if pieces[0][1] >= files.LARGE:
        return files.name_of_large([content])
    return files.name_of_pack(xxhash.xxh3_128_digest(content[offset : offset + size]) for offset, size in pieces)


def _damage(path: Path, pieces: list[tuple[int, int]]) -> str | None:
    """Return what is wrong with a file that should hold buffers at these offsets and of these sizes, or None."""
    if path.stat().st_size < max((offset + size for offset, size in pieces), default=1):
        return f"{path} is cut short"
    if pieces and not stamps.is_stamped(path, path.name) and _name_by_content(path, pieces) != path.name:
        return f"{path} has been overwritten"
    return None


class Reader:
    """Gives the buffers of one payload. Format 1 lists only its files' names, so their content is not checked."""

    def __init__(self, folder: RunFolder, places: Sequence[Place | str]) -> None:
        self._folder = folder
        self._pieces: defaultdict[str, set[tuple[int, int]]] = defaultdict(set)
        for name, offset, size in (place for place in places if not isinstance(place, str)):
            self._pieces[name].add((offset, size))
        self._paths: dict[str, Path] = {}
        self._packs: dict[str, mmap.mmap] = {}

    def _search(self, name: str) -> Path:
        problems = []
        for directory in _directories(self._folder):
            try:
                require_private(directory)
                problem = _damage(directory / name, sorted(self._pieces[name]))
            except FileNotFoundError:
                continue
            except UsageError as belongs_to_another_user:
                problem = str(belongs_to_another_user)
            if problem is None:
                return directory / name
            problems.append(problem)
        why = problems[0] if problems else f"there is no {self._folder.data / name}"
        raise Damaged(f"A data file of {self._folder.id}", why)

    def _map(self, name: str) -> mmap.mmap:
        if name not in self._paths:
            self._paths[name] = self._search(name)
        return _map(self._paths[name])

    def buffer(self, place: Place | str) -> mmap.mmap | memoryview:
        """Return the buffer at this place. A large one gets a map of its own, since an equal one shares its file."""
        if isinstance(place, str):
            return self._map(place)
        name, offset, size = place
        if size >= files.LARGE:
            return self._map(name)
        if name not in self._packs:
            self._packs[name] = self._map(name)
        return memoryview(self._packs[name])[offset : offset + size]
