"""Commands, namespaces and user ids, as the test sites need them. This imports only the standard library."""

import ctypes
import functools
import os
import platform
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
# tests/support/second_site.py sets this variable.
IS_SECOND_SITE = "SECOND_SITE" in os.environ
SECOND_SITE_FOLDER = Path(os.environ.get("SECOND_SITE_FOLDER") or "/var/tmp/notebook-slurm-second-site")
PACKAGES = "slurm-wlm munge iproute2 bindfs"
NEW_MOUNTS, NEW_HOST_NAME, NEW_NETWORK = 0x20000, 0x4000000, 0x40000000
PR_SET_DUMPABLE = 4
libc = ctypes.CDLL(None, use_errno=True)


def obstacle():
    """Why this machine cannot host the cluster, or None."""
    if os.geteuid() != 0:
        return "the test cluster needs root"
    if missing := [name for name in ("slurmctld", "slurmd", "munged", "ip", "bindfs") if not shutil.which(name)]:
        return f"the test cluster needs {', '.join(missing)} (on Debian: apt-get install {PACKAGES})"
    if not Path("/sys/fs/cgroup/freezer").is_dir():
        return "the test cluster needs version 1 cgroups"
    if subprocess.run(["unshare", "--net", "--pid", "--fork", "true"], capture_output=True).returncode:
        return "the test cluster needs to make namespaces"
    return None


def until(condition, timeout=120, every=0.05):
    """Wait for a condition, and return its value."""
    give_up = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > give_up:
            where = condition.__code__ if hasattr(condition, "__code__") else None
            raise TimeoutError(f"not true in {timeout} s: {where and f'{where.co_filename}:{where.co_firstlineno}'}")
        time.sleep(every)
    return value


def sh(*words):
    return subprocess.run(list(map(str, words)), check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def unshare(namespaces):
    if libc.unshare(namespaces):
        raise OSError(ctypes.get_errno(), "unshare")
    sh("mount", "--make-rprivate", "/")


@contextmanager
def acting_as(uid):
    """Every thread, and all that they start, is this user. The saved id stays root's, which is the way back."""

    def become(uid, gid, groups):
        os.setresuid(0, 0, 0)
        os.setgroups(groups)
        os.setresgid(gid, gid, 0)
        os.setresuid(uid, uid, 0)
        _reclaim_proc_folder()

    before = os.getuid(), os.getgid(), os.getgroups()
    become(uid, uid, [uid])
    try:
        yield
    finally:
        become(*before)


def as_admin(method):
    """Under `acting_as`, the calling thread alone is root for a while: `os.setresuid` would change the watcher too."""

    def become(uid):
        setresuid = {"x86_64": 117, "aarch64": 147}[platform.machine()]
        if libc.syscall(setresuid, uid, uid, 0):
            raise OSError(ctypes.get_errno(), "setresuid")
        _reclaim_proc_folder()

    @functools.wraps(method)
    def wrapper(*args, **kwargs):
        if (uid := os.getuid()) == 0:
            return method(*args, **kwargs)
        become(0)
        try:
            return method(*args, **kwargs)
        finally:
            become(uid)

    return wrapper


def _reclaim_proc_folder():
    """Linux gives root the files in /proc of a process that changes its user, and an ordinary process owns its own."""
    libc.prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)
