"""Runs tests, or any command, on the second test site.

    python -m tests.support.second_site PYTEST_ARGUMENTS...
    python -m tests.support.second_site --shell COMMAND...    runs it on the login host, in a shared folder

The first site (tests/support/cluster.py) is as easy as a cluster can be. On this one:

- Python and PyTorch are conda-forge's, and the tests run as an ordinary user.
- Slurm is 24.11, with accounting, a limit on submitted jobs, small arrays and a grace time before preemption.
- The shared folders cache as NFS does, and refuse locks.
- The nodes cannot write to the user's home, and each takes its own name to mean 127.0.1.1.
- Each job has its own TMPDIR, which ends with it.

Any Python can run this module. It installs what is missing, with tests/support/install-second-site.
"""

import importlib.util
import os
import platform
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.system import CHECKOUT, NEW_MOUNTS, SECOND_SITE_FOLDER, obstacle, sh, unshare

# When it is set, tests/conftest.py skips every test and gives its value as the reason.
OBSTACLE_VARIABLE = "SECOND_SITE_OBSTACLE"
CONDA, DEBIAN, COPY = (SECOND_SITE_FOLDER / name for name in ("conda", "debian", "checkout"))
PYTHON = CONDA / "bin/python"
COMMANDS = ("sacct", "sacctmgr", "salloc", "sbatch", "scancel", "scontrol", "sdiag", "sinfo", "squeue", "srun", "sstat")
SLURM = [
    *(f"usr/bin/{name}" for name in COMMANDS),
    *(f"usr/sbin/{name}-wlm" for name in ("slurmctld", "slurmd", "slurmstepd")),
    f"usr/lib/{platform.machine()}-linux-gnu/slurm-wlm",
]


def install():
    """Returns why the site cannot be set up on this machine, or None when it is ready."""
    if why := obstacle():
        return why
    said = ""
    with subprocess.Popen(
        [CHECKOUT / "tests/support/install-second-site"], stdout=subprocess.PIPE, text=True
    ) as installer:
        for said in installer.stdout:
            if "is not installed" not in said:
                print(said, end="", file=sys.stderr, flush=True)
    if installer.returncode:
        sys.exit("tests/support/install-second-site failed")
    return said.partition("is not installed: ")[2].rstrip(".\n") or None


def skip(why, arguments):
    message = f"The second test site cannot be set up: {why}."
    if os.environ.get("CI") or arguments[:1] == ["--shell"]:
        return message
    print(message, flush=True)
    if not importlib.util.find_spec("pytest"):
        return 0
    environment = os.environ | {OBSTACLE_VARIABLE: f"no second site: {why}"}
    return subprocess.call([sys.executable, "-m", "pytest", *arguments], env=environment)


def copy_checkout():
    """Put this checkout where the editable install points, for this process and its children alone.

    It is a copy because the checkout's own permissions may keep other users out.
    """

    def unwanted(folder, names):
        if Path(folder) != CHECKOUT:
            return ["__pycache__"]
        output = ("slurm_runs", "lightning_logs", "test-output")
        folders = [name for name in names if Path(folder, name).is_dir()]
        return [name for name in folders if name[0] == "." or name in output or Path(folder, name, "bin").is_dir()]

    sh("mount", "-t", "tmpfs", "none", COPY)
    shutil.copytree(CHECKOUT, COPY, symlinks=True, ignore=unwanted, dirs_exist_ok=True)
    sh("chmod", "-R", "a+rX,go-w", COPY)
    # The user cannot write there, so every job would otherwise compile the package again.
    subprocess.run([PYTHON, "-I", "-m", "compileall", "-qq", COPY / "notebook_slurm"])
    (COPY / "test-output").mkdir()
    (COPY / "test-output").chmod(0o1777)


def keep_screenshots():
    if any((COPY / "test-output").iterdir()) and os.access(CHECKOUT, os.W_OK):
        kept = CHECKOUT / "test-output/second-site"
        kept.mkdir(parents=True, exist_ok=True)
        sh("cp", "-rT", COPY / "test-output", kept)


def site_environment():
    """The caller's, as if conda's Python had been activated, less what points at the caller's own files."""
    callers = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "TMPDIR", "XDG_", "CONDA_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(callers)}
    path = f"{CONDA}/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    return kept | {"SECOND_SITE": "1", "PATH": path, "CONDA_PREFIX": str(CONDA), "CONDA_DEFAULT_ENV": str(CONDA)}


def in_the_copy(argument):
    """Paths of tests are given relative to the checkout, or lie in it."""
    return argument.replace(str(CHECKOUT), str(COPY), 1) if argument.startswith(f"{CHECKOUT}/tests") else argument


def main(arguments):
    if arguments == ["--shell"]:
        return __doc__
    if why := install():
        return skip(why, arguments)
    os.umask(0o022)
    unshare(NEW_MOUNTS)
    copy_checkout()
    for path in SLURM:
        sh("mount", "--bind", "--read-only", DEBIAN / path, f"/{path}")
    if arguments[:1] == ["--shell"]:
        command = [PYTHON, "-m", "tests.support.awkward", *arguments[1:]]
    else:
        command = [PYTHON, "-m", "pytest", "-p", "no:cacheprovider", *map(in_the_copy, arguments)]
    # An ordinary user's dying process cannot take root's daemons with it, but the end of a process namespace does.
    # Its first process must collect the orphans, which bash does.
    contained = ["setpriv", "--pdeathsig", "KILL", "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    contained += ["bash", "-c", '"$@"; exit', "second-site"]
    # Ctrl-C reaches the command too, which needs time to clean up.
    signal.signal(signal.SIGINT, lambda *_: None)
    status = subprocess.call([*contained, *command], cwd=COPY, env=site_environment())
    keep_screenshots()
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
