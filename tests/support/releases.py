"""Real releases from git, installed in a folder of their own and then upgraded in place."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.system import CHECKOUT

COMMITS = {"0.1.0": "806e67c", "0.2.0": "cdfbc73"}
# The checkout may belong to another user than the one who runs the tests.
GIT = ["git", "-c", "safe.directory=*", "-C", str(CHECKOUT)]
# The old releases cannot import the tests, so their kernels are given the work as text.
COUNT = """
import os, time
import notebook_slurm as ns
from notebook_slurm import job

def count():
    seen = []
    for step in job.steps(10**6, seen=seen):
        seen.append(step)
        open("counting", "w").close()
        time.sleep(0.02)
        if os.path.exists("enough"):
            break
    return seen
"""


def obstacle():
    """Why the releases cannot be had, or None."""
    if not shutil.which("git"):
        return "the old releases need git"
    for release, commit in COMMITS.items():
        if subprocess.run([*GIT, "cat-file", "-e", commit], capture_output=True).returncode:
            return f"release {release} needs the repository's history"
    return None


class Installation:
    """A folder that stands for site-packages."""

    def __init__(self, path):
        path.mkdir()
        self.path, self.package = path, path / "notebook_slurm"
        self.environment = os.environ | {"PYTHONPATH": str(path)}

    def uninstall(self):
        shutil.rmtree(self.package, ignore_errors=True)

    def install(self, release=None):
        """Replace what is installed, by default with today's package. As pip does, this writes every file anew."""
        self.uninstall()
        if release is None:
            shutil.copytree(CHECKOUT / "notebook_slurm", self.package, copy_function=shutil.copyfile)
        else:
            archive = subprocess.check_output([*GIT, "archive", COMMITS[release], "notebook_slurm"])
            subprocess.run(["tar", "-xm", "-C", self.path], input=archive, check=True)

    def run(self, code):
        """Run the code in a new process that uses this installation, and return the last line that it prints."""
        printed = subprocess.check_output([sys.executable, "-c", code], env=self.environment, text=True)
        return printed.splitlines()[-1]

    def submit(self, code, call):
        """Return the folder of the run that the call makes."""
        return Path(self.run(f"{code}\nprint({call}.path)"))
