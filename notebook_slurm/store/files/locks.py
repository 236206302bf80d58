"""Locks that work between hosts on any shared file system.

flock is refused on some (Lustre without `-o flock`, NFS without lockd) and only reaches one host on others. Creating a
file that must not exist yet works everywhere, so a lock is such a file, which names its holder and is deleted to
release it. A holder can be killed. Its own host sees that the process is gone, and takes the lock over at once. Other
hosts see that the file has stopped growing, since a live holder adds a byte to it every few seconds.
"""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from notebook_slurm.store.files.fresh import read_fresh

HEARTBEAT_SECONDS = 3.0
ABANDONED_SECONDS = 30.0
_LONGEST_PAUSE_SECONDS = 0.2


def _process_table() -> str:
    """Name the set of processes that this one can see. A container shares its host's name, but not its processes."""
    return f"{socket.gethostname()}/{os.stat('/proc/self/ns/pid').st_ino}"


def is_running(pid: str) -> bool:
    """Return whether a process of this host exists and has not exited."""
    try:
        state = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return False
    return state not in b"ZX"


def _has_died(content: bytes) -> bool:
    """Return True only if the holder is certain to be gone, which only its own host can tell."""
    words = content.decode(errors="replace").split()
    if len(words) < 3 or words[0] != _process_table():
        return False
    return not is_running(words[1])


def _read(path: Path) -> bytes | None:
    try:
        return read_fresh(path)
    except FileNotFoundError:
        return None


def try_to_take(path: Path, token: str) -> bool:
    """Take the lock if it is free, and return whether it was. The token tells this hold of it from any other."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        return False
    # An empty file locks just as well, and `nbslurm clean` has to work on a full disk.
    with suppress(OSError), open(descriptor, "w") as file:
        file.write(f"{_process_table()} {os.getpid()} {token}\n")
    return True


def _remove_abandoned(path: Path, content: bytes) -> None:
    # Under a lock of its own, or a second waiter could remove the lock that the first has just taken.
    with held_briefly(path.with_name(f"{path.name}.takeover")):
        if _read(path) == content:
            path.unlink(missing_ok=True)


def _take(path: Path, token: str) -> None:
    pause, last_content, unchanged_since = 0.001, None, time.monotonic()
    while not try_to_take(path, token):
        content = _read(path)
        if content != last_content:
            # Timed by this host's clock alone, since those of other hosts may be off.
            last_content, unchanged_since = content, time.monotonic()
        if content is not None and (_has_died(content) or time.monotonic() - unchanged_since > ABANDONED_SECONDS):
            _remove_abandoned(path, content)
        time.sleep(pause)
        pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)


@contextmanager
def held_briefly(path: Path) -> Iterator[None]:
    """Hold the lock for a few file operations. That needs no heartbeat, and so no thread."""
    _take(path, token := os.urandom(8).hex())
    try:
        yield
    finally:
        # If this process was suspended for long, the lock is someone else's by now. On a full disk it names nobody.
        # A lock that the storage will not let go of is taken over as abandoned, and the work under it stands.
        with suppress(OSError):
            if token.encode() in (content := _read(path) or b"") or not content.strip(b"."):
                path.unlink(missing_ok=True)


@contextmanager
def held(path: Path) -> Iterator[None]:
    """Hold the lock for as long as the block takes, waiting for it first if need be."""
    released = threading.Event()

    def keep_alive() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            # The folder may be full or deleted; the next beat tries again.
            with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file:
                file.write(b".")

    heartbeat = threading.Thread(target=keep_alive, name="notebook-slurm lock", daemon=True)
    with held_briefly(path):
        heartbeat.start()
        try:
            yield
        finally:
            released.set()
            heartbeat.join()


def is_held(path: Path) -> bool:
    """Tell without waiting. A lock that another host left behind counts as held for an hour."""
    content = _read(path)
    try:
        return content is not None and not _has_died(content) and time.time() - path.stat().st_mtime < 3600
    except FileNotFoundError:
        return False
