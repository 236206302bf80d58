"""The user's list of roots, through which a run is found from any folder."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import platformdirs

from notebook_slurm.store import lines
from notebook_slurm.store.folder import RunFolder

_FIRST_FOLDER = os.path.realpath("/proc/self/cwd")


def state_folder() -> Path:
    return platformdirs.user_state_path("notebook_slurm")


def _index_file() -> Path:
    return state_folder() / "roots.jsonl"


def roots() -> list[Path]:
    return [Path(record["root"]) for record in lines.Follower(_index_file()).records() if "root" in record]


def remember(root: Path) -> None:
    if root not in roots():
        _index_file().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lines.append(_index_file(), {"root": str(root)}, lock=True)


def folders(also_in: Path) -> Iterator[RunFolder]:
    """The user's own runs, in every known root."""
    for root in dict.fromkeys([also_in, *roots()]):
        with suppress(OSError), os.scandir(root) as entries:
            for entry in entries:
                # The folder's own owner: in a shared root, someone else's may hold links to the user's files.
                with suppress(OSError):
                    is_own = entry.stat(follow_symlinks=False).st_uid == os.getuid()
                    if is_own and os.path.exists(f"{entry.path}/run.json"):
                        yield RunFolder(root / entry.name)


def notebook() -> str:
    """What this process works for: the notebook, or else the folder that it started in."""
    return os.environ.get("JPY_SESSION_NAME") or _FIRST_FOLDER


def _session_file() -> Path:
    name = hashlib.sha256(os.fsencode(notebook())).hexdigest()[:16]
    return state_folder() / "sessions" / name


def session() -> Path | None:
    """The session that this notebook's runs go to."""
    with suppress(FileNotFoundError):
        return _session_file().readlink()
    return None


def set_session(folder: Path | None) -> None:
    (link := _session_file()).unlink(missing_ok=True)
    if folder:
        link.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        link.symlink_to(folder)
