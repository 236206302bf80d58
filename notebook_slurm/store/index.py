"""What the user's processes keep between them: the list of roots, and which session each notebook uses.

Both lie in the home folder. Some sites mount that read-only on their nodes, so a kernel that runs in a job may have
to write them in the default root instead. Both places are always read.
"""

import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import platformdirs

from notebook_slurm.store.files import lines
from notebook_slurm.store.folder import RunFolder, require_private

_FIRST_FOLDER = os.path.realpath("/proc/self/cwd")
_ROOTS = "roots.jsonl"


def _state_folders(default_root: Path) -> tuple[Path, Path]:
    return platformdirs.user_state_path("notebook_slurm"), default_root / f".state-{os.getuid()}"


def _readable_state_folders(default_root: Path) -> list[Path]:
    in_home, in_root = _state_folders(default_root)
    is_own = os.path.lexists(in_root) and in_root.lstat().st_uid == os.getuid()
    return [in_home, in_root] if is_own else [in_home]


def _write_state(default_root: Path, write: Callable[[Path], None]) -> None:
    in_home, in_root = _state_folders(default_root)
    try:
        in_home.mkdir(mode=0o700, parents=True, exist_ok=True)
        write(in_home)
    except OSError:
        in_root.mkdir(mode=0o700, parents=True, exist_ok=True)
        require_private(in_root)
        write(in_root)


def _recorded_roots(default_root: Path) -> list[Path]:
    files = (lines.Follower(folder / _ROOTS) for folder in _readable_state_folders(default_root))
    return [Path(record["root"]) for file in files for record in file.records() if "root" in record]


def roots(default_root: Path) -> list[Path]:
    """Return the default root and every root that the user has submitted to."""
    return list(dict.fromkeys([default_root, *_recorded_roots(default_root)]))


def remember(root: Path, default_root: Path) -> None:
    if root not in _recorded_roots(default_root):
        _write_state(default_root, lambda folder: lines.append(folder / _ROOTS, {"root": str(root)}, lock=True))


def folders(default_root: Path) -> Iterator[RunFolder]:
    """Yield the user's own runs, in every known root."""
    for root in roots(default_root):
        # A root may have been deleted, or lie on a file system that this host lacks. The others are still listed.
        with suppress(OSError), os.scandir(root) as entries:
            for entry in entries:
                # The folder's own owner: in a shared root, someone else's may hold links to the user's files.
                with suppress(FileNotFoundError):  # it has been deleted meanwhile
                    is_own = entry.stat(follow_symlinks=False).st_uid == os.getuid()
                    if is_own and os.path.exists(f"{entry.path}/run.json"):
                        yield RunFolder(root / entry.name)


def notebook() -> str:
    """Return what this process works for: the notebook, or else the folder that it started in."""
    # VS Code names the notebook in a variable of the kernel, and Jupyter in one of the environment.
    in_vs_code = vars(sys.modules["__main__"]).get("__vsc_ipynb_file__")
    return str(in_vs_code or os.environ.get("JPY_SESSION_NAME") or _FIRST_FOLDER)


def _session_link(state_folder: Path, of_notebook: str) -> Path:
    return state_folder / "sessions" / hashlib.sha256(os.fsencode(of_notebook)).hexdigest()[:16]


def session(default_root: Path, of_notebook: str | None = None) -> Path | None:
    """Return the folder of the session that a notebook's runs go to, by default this notebook's."""
    places = (_session_link(folder, of_notebook or notebook()) for folder in _readable_state_folders(default_root))
    links = list(filter(os.path.lexists, places))
    with suppress(FileNotFoundError):  # the notebook is replacing its link
        if links and (target := max(links, key=lambda link: link.lstat().st_mtime).readlink()) != Path(os.devnull):
            return target
    return None


def set_session(folder: Path | None, default_root: Path) -> None:
    """With None the notebook has no session. That is written down too, to outdate a link that cannot be removed."""

    def write(state_folder: Path) -> None:
        (link := _session_link(state_folder, notebook())).parent.mkdir(mode=0o700, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(folder or os.devnull)

    _write_state(default_root, write)
