"""Where everything lies in a run's folder. docs/run-folder.md describes the files."""

import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

import msgspec

from notebook_slurm.errors import UsageError
from notebook_slurm.lifecycle.events import Event
from notebook_slurm.lifecycle.kinds import TRAITS, Kind, Traits
from notebook_slurm.store import journals
from notebook_slurm.store.files import lines, locks

FORMAT = 3


@dataclass
class Spec:
    """What was submitted. It is written once, before the first job."""

    name: str
    kind: Kind
    cwd: str
    python: str
    created: float = field(default_factory=time.time)
    saves: bool = False  # known before it starts; a running job may find out later
    environment: dict[str, str] = field(default_factory=dict)
    withheld: list[str] = field(default_factory=list)  # variables whose values may be secret
    import_paths: list[str] = field(default_factory=list)
    origins: dict[str, str] = field(default_factory=dict)  # entry of code/ -> where it was copied from
    argv: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)  # of the kernel's Python and of what the payload needs
    index: int | None = None  # which item of a map, whose runs share one payload
    parent: tuple[str, int] | None = None  # the folder and the step that it was forked from
    cell: tuple[str, float] | None = None  # which cell submitted it, and when that began to run
    notebook: str | None = None  # what submitted it, by which its session is found
    installation: str | None = None  # changes when this package is upgraded
    format: int = FORMAT

    @property
    def traits(self) -> Traits:
        return TRAITS[self.kind]


def _entry(name: str) -> "cached_property[Path]":
    """Return a path that is made when first used. A list of runs opens thousands of folders, but few of their files."""
    return cached_property(lambda folder: folder.path / name)


class RunFolder:
    spec_file = _entry("run.json")
    payload = _entry("payload.pkl")
    layers = _entry("layers.pkl")
    cells = _entry("cells.json")
    start = _entry("start.ckpt")
    code = _entry("code")
    script = _entry("script.py")
    requests = _entry("requests.jsonl")
    events = _entry("events.jsonl")
    metrics = _entry("metrics.jsonl")
    outlines = _entry("outlines.json")  # only earlier releases wrote it; metrics/outlines.py has today's file
    usage = _entry("usage.jsonl")
    displays = _entry("displays.jsonl")
    displayed = _entry("displays")
    trials = _entry("trials.jsonl")
    experiment = _entry("tune")
    checkpoints = _entry("checkpoints")
    jobs = _entry("jobs")
    logs = _entry("logs")

    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = path.name

    @property
    def data(self) -> Path:
        """The folder of data files. Each user has their own, so a root that a group writes to stays private."""
        return self.path.parent / f".data-{os.getuid()}"

    @classmethod
    def propose(cls, root: Path, name: str) -> "RunFolder":
        """Return a folder with a fresh id. Nothing is written yet."""
        stem = re.sub(r"[^\w.]+", "-", name).strip("-.")[:40] or "run"
        while (path := root / f"{stem}-{os.urandom(2).hex()}").exists() or os.path.exists(f"{path}-0"):
            continue
        return cls(path)

    def create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True)
        self.restore_empty_parts()
        # NFS remembers that a name was missing, so whatever is polled exists from the start.
        for file in (self.requests, self.events, self.metrics, self.trials, self.usage, self.displays):
            file.touch()
        (self.path / ".gitignore").write_text("*\n")

    def restore_empty_parts(self) -> None:
        """Make the subfolders, which a purge of scratch space takes once they are empty."""
        for directory in (self.code, self.checkpoints, self.jobs, self.logs):
            directory.mkdir(exist_ok=True)

    def cancel_mark(self, submission: int) -> Path:
        """Return the empty file that stands for a cancel when the disk is too full to record it in a journal."""
        return self.jobs / f"{submission}.cancelled"

    def log(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    def job_script(self, submission: int) -> Path:
        return self.jobs / f"{submission}.sh"

    def job_log(self, submission: int) -> Path:
        """Return the file with what Slurm and the `setup` lines print."""
        return self.jobs / f"{submission}.log"

    def result(self, attempt: int) -> Path:
        return self.path / f"result-{attempt}.pkl"

    def write_spec(self, spec: Spec) -> None:
        with whole_file(self.spec_file) as part:
            part.write_text(json.dumps(asdict(spec), indent=1))

    def read_spec(self) -> Spec:
        try:
            fields = json.loads(self.spec_file.read_bytes())
            if fields["format"] <= FORMAT:
                return msgspec.convert(fields, Spec)
        except (OSError, ValueError, KeyError, TypeError, msgspec.ValidationError) as error:
            raise UsageError(f"{self.spec_file} cannot be read: {error}") from None
        raise UsageError(f"{self.path} has format {fields['format']}; upgrade notebook-slurm to open it.")

    def requests_lock(self) -> AbstractContextManager[None]:
        """Return the run's one lock. It is held for a few file operations, and never while waiting for Slurm."""
        return locks.held_briefly(lines.lock_of(self.requests))

    def add_request(self, *events: Event) -> None:
        """Append to the journal that everyone but the leader shares."""
        with self.requests_lock():
            journals.append(self.requests, events)

    @property
    def is_deleted(self) -> bool:
        """Whether the folder is known to be gone. If its whole file system is away, that is not known."""
        try:
            self.spec_file.stat()
        except FileNotFoundError:
            return os.path.exists(self.path.parent.parent)
        except OSError:
            return False
        return False

    @property
    def is_on_full_disk(self) -> bool:
        """Whether the file system is known to have no room. A quota that is used up does not show here."""
        try:
            space = os.statvfs(self.path)
        except OSError:
            return False
        return space.f_blocks > 0 and space.f_bavail == 0

    @property
    def is_own(self) -> bool:
        return self.path.stat().st_uid == os.getuid()

    def require_own(self) -> None:
        """Raise UsageError unless the folder is the user's own. Unpickling runs code, so nobody else's is loaded."""
        if not self.path.exists():
            raise UsageError(f"{self.path} has been deleted.")
        if not self.is_own:
            raise UsageError(f"{self.path} belongs to another user, so nothing in it is loaded or changed.")


def require_private(path: Path) -> None:
    """Refuse a folder in which another user could have put files. In a shared root, anyone can take its name first."""
    found = path.stat()
    if os.getuid() != found.st_uid or os.getuid() != path.lstat().st_uid:
        raise UsageError(f"{path} belongs to another user, so it is not used. Set root to a folder of your own.")


def share(source: str | Path, target: str | Path) -> None:
    """Make a hard link, which takes no space and outlives the source, or a copy where there are no links."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def part_of(path: Path) -> Path:
    """Return a hidden name beside `path`, under which to write the file until it is whole."""
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}.part")


def publish(part: Path, path: Path) -> None:
    """Give a finished file its name, so that the name never stands for half a file."""
    with part.open("rb") as file:
        os.fsync(file.fileno())
    part.replace(path)


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield where to write. `path` appears only if that succeeds."""
    part = part_of(path)
    try:
        yield part
        publish(part, path)
    finally:
        part.unlink(missing_ok=True)
