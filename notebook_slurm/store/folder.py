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
from typing import Any

from notebook_slurm.errors import UsageError
from notebook_slurm.store import lines, locks

FORMAT = 3


@dataclass
class Spec:
    """What was submitted. Written once, before the first job."""

    name: str
    kind: str  # "fit", "tune", "function", "script", "cell" or "session"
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
    format: int = FORMAT


def _entry(name: str) -> "cached_property[Path]":
    """Made when first used, since a list of runs opens thousands of folders and few of their files."""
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
    outlines = _entry("outlines.json")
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
        """Shared by the runs of one user, so a root that a group writes to stays private."""
        return self.path.parent / f".data-{os.getuid()}"

    @classmethod
    def propose(cls, root: Path, name: str) -> "RunFolder":
        """A folder with a fresh id; nothing is written yet."""
        stem = re.sub(r"[^\w.]+", "-", name).strip("-.")[:40] or "run"
        while (path := root / f"{stem}-{os.urandom(2).hex()}").exists() or os.path.exists(f"{path}-0"):
            continue
        return cls(path)

    def create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True)
        for directory in (self.code, self.checkpoints, self.jobs, self.logs):
            directory.mkdir()
        # NFS remembers that a name was missing, so whatever is polled exists from the start.
        for file in (self.requests, self.events, self.metrics, self.trials, self.usage, self.displays):
            file.touch()
        (self.path / ".gitignore").write_text("*\n")

    def log(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    def job_script(self, submission: int) -> Path:
        return self.jobs / f"{submission}.sh"

    def job_log(self, submission: int) -> Path:
        """What Slurm and the `setup` lines print."""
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
                return Spec(**fields)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{self.spec_file} cannot be read: {error}") from None
        raise UsageError(f"{self.path} has format {fields['format']}; upgrade notebook-slurm to open it.")

    def add_request(self, type: str, **fields: Any) -> None:
        """The login side's journal, which kernels and commands share."""
        lines.append(self.requests, {"type": type, "time": time.time(), **fields}, lock=True)

    def add_event(self, type: str, **fields: Any) -> None:
        """The job's journal. Only the leader of the current attempt writes it."""
        lines.append(self.events, {"type": type, "time": time.time(), **fields})

    def submitting(self) -> AbstractContextManager[None]:
        """Return the lock that keeps two kernels from giving one run two jobs."""
        return locks.held(self.jobs / "submitting.lock")

    @property
    def is_own(self) -> bool:
        return self.path.stat().st_uid == os.getuid()

    def require_own(self) -> None:
        """Unpickling runs code, so it is only done on the user's own files."""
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
    """As a hard link, which takes no space and outlives the source. Some file systems have none."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def part_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}.part")


def publish(part: Path, path: Path) -> None:
    """Give a finished file its name, so that the name never stands for half a file."""
    with part.open("rb") as file:
        os.fsync(file.fileno())
    part.replace(path)


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yields where to write; `path` appears only if that succeeds."""
    part = part_of(path)
    try:
        yield part
        publish(part, path)
    finally:
        part.unlink(missing_ok=True)
