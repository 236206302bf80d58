"""Storage that a test can break and mend, for runs on this machine."""

import errno
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

from tests.support.system import libc, sh, until

MS_BIND, MNT_DETACH = 0x1000, 2


def obstacle():
    """Why this machine cannot mount such storage, or None."""
    if os.geteuid() != 0 or not shutil.which("bindfs"):
        return "storage that fails needs root and bindfs"
    return None


def _unmount_all(path):
    while libc.umount2(os.fsencode(path), MNT_DETACH) == 0:
        continue


class FileServer:
    """Serves the folder `path`. While it is down every call there fails, and a file that was open never works again."""

    def __init__(self, parent):
        self.path, self.disk, self._spare = (parent / name for name in ("served", "disk", "spare"))
        for folder in (self.path, self.disk, self._spare):
            folder.mkdir()
        self.start()

    def start(self):
        """The new mount covers the dead one, so that the folder never looks empty in between."""
        options = "attr_timeout=0,entry_timeout=0,negative_timeout=0"
        command = ["setpriv", "--pdeathsig", "KILL", "bindfs", "-f", "-o", options, self.disk, self._spare]
        self._process = subprocess.Popen(command)
        until(self._spare.is_mount)
        if libc.mount(os.fsencode(self._spare), os.fsencode(self.path), None, MS_BIND, None):
            raise OSError(f"{self.path} cannot be mounted")
        _unmount_all(self._spare)

    def stop(self):
        self._process.kill()
        self._process.wait()

    @contextmanager
    def down(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    def close(self):
        self.stop()
        _unmount_all(self.path)


class SmallDisk:
    def __init__(self, parent):
        self.path = parent / "small"
        self.path.mkdir()
        sh("mount", "-t", "tmpfs", "-o", "size=8m", "none", self.path)

    @contextmanager
    def full(self):
        """Each file's last page has room left, so that is used up too."""
        for file in [*self.path.rglob("*.jsonl"), *self.path.rglob("*.log")]:
            with file.open("ab") as opened:
                opened.write(b"\n" * (-file.stat().st_size % os.sysconf("SC_PAGE_SIZE")))
        ballast = self.path / "ballast"
        with suppress(OSError):
            ballast.write_bytes(bytes(16 << 20))
        if os.statvfs(self.path).f_bavail:
            raise OSError(errno.EAGAIN, f"{self.path} is not full")
        try:
            yield
        finally:
            ballast.unlink()

    def close(self):
        _unmount_all(self.path)
