"""A Python with the tests' packages that every user of the test cluster can run."""

import shutil
import sys
import sysconfig
from pathlib import Path

from tests.support.system import CHECKOUT, IS_SECOND_SITE, sh

# The first site's own Python may lie under root's home. The second site's is installed for all to read.
BASE_PYTHON = sys.executable if IS_SECOND_SITE else "/usr/bin/python3"


class PublicPython:
    """This checkout and this Python's packages, for users who may reach neither. It needs a mount namespace."""

    def __init__(self, path):
        self.checkout, self.packages = path / "checkout", path / "packages"
        for source, target in ((CHECKOUT, self.checkout), (sys.prefix, self.packages)):
            target.mkdir(parents=True)
            sh("mount", "--bind", "--read-only", source, target)

    @staticmethod
    def obstacle():
        version = "Python {}.{}.".format(*sys.version_info)
        if not shutil.which(BASE_PYTHON) or not sh(BASE_PYTHON, "--version").startswith(version):
            return f"ordinary users need {BASE_PYTHON} to be {version}x, as the tests' own is"
        return None

    def make_environment(self, prefix):
        """Returns its Python."""
        sh(BASE_PYTHON, "-m", "venv", "--without-pip", prefix)
        libraries = Path(sysconfig.get_path("purelib")).relative_to(sys.prefix)
        (prefix / libraries / "public.pth").write_text(f"{self.checkout}\n{self.packages / libraries}\n")
        (prefix / "etc").mkdir()
        for folder in ("share", "etc/jupyter"):
            (prefix / folder).symlink_to(self.packages / folder)
        python = prefix / "bin/python"
        for pattern in ("nbslurm", "jupyter*", "batchspawner-*"):
            for script in self.packages.glob(f"bin/{pattern}"):
                body = script.read_text().partition("\n")[2]
                (copy := prefix / "bin" / script.name).write_text(f"#!{python}\n{body}")
                copy.chmod(0o755)
        return python

    def close(self):
        sh("umount", "-l", self.checkout, self.packages)
