"""A real two-node Slurm cluster on one machine, with no accounting database.

The calling process becomes the host `login`. The nodes `n1` and `n2` each have their own network, host name,
processes and mounts. No host has a route to anything but the other two, and all of it ends with the caller.

    python -m tests.cluster COMMAND...      runs a command on the login host of a fresh cluster
    python -m tests.cluster --ordinary-user PYTEST_ARGUMENTS...      runs tests whose jobs are not root's

With TEST_CLUSTER_SLURM=FOLDER it runs the Slurm that tests/install-newer-slurm put there.
"""

import ctypes
import functools
import os
import platform
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

PACKAGES = "slurm-wlm munge iproute2 bindfs"
ADDRESSES = {"login": "10.77.0.1", "n1": "10.77.0.11", "n2": "10.77.0.12"}
NODES = ("n1", "n2")
DEFAULTS = {
    "ProctrackType": "proctrack/cgroup",
    "TaskPlugin": "task/cgroup",
    "SelectType": "select/cons_tres",
    "SelectTypeParameters": "CR_CPU_Memory",
    "DefMemPerCPU": 1500,
    "SlurmdParameters": "config_overrides",
    "SlurmdTimeout": 10,
    "ReturnToService": 2,
    "GresTypes": "gpu",
    "PreemptType": "preempt/partition_prio",
    "PreemptMode": "REQUEUE",
    "EnforcePartLimits": "ALL",
    "MailProg": "/bin/true",
    "SlurmUser": "root",
    "SlurmctldHost": "login",
    "ClusterName": "test",
}
TOPOLOGY = """
NodeName=n[1-2] CPUs=4 RealMemory=8000 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES MaxTime=2-00:00:00 PriorityTier=10 PreemptMode=OFF
PartitionName=debug Nodes=ALL MaxTime=10 PriorityTier=10 PreemptMode=OFF
PartitionName=scavenger Nodes=ALL MaxTime=1-00:00:00 PriorityTier=1 PreemptMode=REQUEUE
PartitionName=spot Nodes=ALL MaxTime=1-00:00:00 PriorityTier=1 PreemptMode=CANCEL
"""
# They exist on the cluster's hosts alone.
USERS = {"owner": 61001, "other": 61002}
CHECKOUT = Path(__file__).resolve().parents[1]
SYSTEM_PYTHON = "/usr/bin/python3"
NEW_MOUNTS, NEW_HOST_NAME, NEW_NETWORK = 0x20000, 0x4000000, 0x40000000
CACHING = "attr_timeout=30,entry_timeout=30,negative_timeout=30"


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
    if ctypes.CDLL(None, use_errno=True).unshare(namespaces):
        raise OSError(ctypes.get_errno(), "unshare")
    sh("mount", "--make-rprivate", "/")


@contextmanager
def acting_as(name):
    """Every thread, and all that they start, is one of USERS. Only the saved id stays root's."""
    groups, uid = os.getgroups(), USERS[name]
    os.setgroups([uid])
    os.setresgid(uid, uid, 0)
    os.setresuid(uid, uid, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)
        os.setgroups(groups)


def as_admin(method):
    """Under `acting_as`, the calling thread alone is root for a while: `os.setresuid` would change the watcher too."""

    def become(uid):
        setresuid = {"x86_64": 117, "aarch64": 147}[platform.machine()]
        if ctypes.CDLL(None, use_errno=True).syscall(setresuid, uid, uid, 0):
            raise OSError(ctypes.get_errno(), "setresuid")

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
        if not shutil.which(SYSTEM_PYTHON) or not sh(SYSTEM_PYTHON, "--version").startswith(version):
            return f"ordinary users need {SYSTEM_PYTHON} to be {version}x, as the tests' own is"
        return None

    def make_environment(self, prefix):
        """Returns its Python."""
        sh(SYSTEM_PYTHON, "-m", "venv", "--without-pip", prefix)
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


class Cluster:
    def __init__(self):
        self.path = Path(tempfile.mkdtemp(prefix="slurm-", dir="/var/tmp"))
        self.path.chmod(0o755)
        self.local = self.path / "local"  # every host has its own
        self.cached = self.path / "cached"  # shared, but every host caches sizes and missing names, as on NFS
        self.small = self.path / "small"  # shared, and soon full
        self.homes = self.path / "homes"
        self.settings = None
        self._processes = {}
        self._become_login_host()

    def _become_login_host(self):
        unshare(NEW_MOUNTS | NEW_HOST_NAME | NEW_NETWORK)
        socket.sethostname("login")
        for folder in (self.local, self.cached, self.small, self.path / "server"):
            folder.mkdir()
            folder.chmod(0o1777)
        hosts = ["127.0.0.1 localhost", *(f"{address} {name}" for name, address in ADDRESSES.items())]
        (self.path / "hosts").write_text("\n".join(hosts) + "\n")
        sh("mount", "--bind", self.path / "hosts", "/etc/hosts")
        sh("mount", "--bind", "/dev/null", "/etc/resolv.conf")
        sh("mount", "-t", "tmpfs", "-o", "size=32m", "none", self.small)
        # A node sees the mounts that are there when it boots.
        self.public_python = PublicPython(self.path / "public")
        self._add_users()
        if build := os.environ.get("TEST_CLUSTER_SLURM"):
            self._mount_slurm(Path(build).resolve())
        sh("ip", "link", "set", "lo", "up")
        sh("ip", "link", "add", "eth0", "address", "02:00:00:77:00:01", "type", "bridge")
        sh("ip", "address", "add", ADDRESSES["login"] + "/24", "dev", "eth0")
        sh("ip", "link", "set", "eth0", "up")
        self._spawn("cache", "bindfs", "-f", "-o", CACHING, self.path / "server", self.cached)
        until(self.cached.is_mount)
        sh("mungekey", f"--keyfile={self.path}/munge.key")
        files = [f"--{name}-file={self.path}/munge.{name}" for name in ("key", "pid", "seed")]
        self._spawn("munge", "munged", "--foreground", "--force", f"--socket={self.path}/munge.socket", *files)
        until((self.path / "munge.socket").exists)
        os.environ["SLURM_CONF"] = str(self.path / "slurm.conf")

    def _add_users(self):
        added = {
            "passwd": [f"{name}:x:{uid}:{uid}::{self.homes / name}:/bin/bash" for name, uid in USERS.items()],
            "group": [f"{name}:x:{uid}:" for name, uid in USERS.items()],
        }
        for name, lines in added.items():
            (self.path / name).write_text("\n".join([*Path("/etc", name).read_text().splitlines(), *lines, ""]))
        (self.path / "shadow").touch(0o600)
        self.set_password(None)
        for name in ("passwd", "group", "shadow"):
            sh("mount", "--bind", self.path / name, f"/etc/{name}")
        self.make_homes()

    def set_password(self, password):
        """For both users. Nobody else can log in."""
        hashed = sh("openssl", "passwd", "-6", password) if password else "*"
        lines = ["root:*:::::::", *(f"{name}:{hashed}:::::::" for name in USERS), ""]
        (self.path / "shadow").write_text("\n".join(lines))

    def make_homes(self):
        """Empty, and open to others, so that only a run's own permissions guard it."""
        shutil.rmtree(self.homes, ignore_errors=True)
        for name, uid in USERS.items():
            (self.homes / name).mkdir(parents=True)
            os.chown(self.homes / name, uid, uid)

    def _mount_slurm(self, build):
        for link in (build / "programs").iterdir():
            sh("mount", "--bind", "--read-only", link, "/" / link.readlink().relative_to(build))

    def as_user(self, name):
        """The words that run a command as one of USERS, with nothing of the caller's environment."""
        becoming = ["setpriv", f"--reuid={name}", f"--regid={name}", "--init-groups", "--reset-env"]
        return [*becoming, "env", f"--chdir={self.homes / name}", f"SLURM_CONF={os.environ['SLURM_CONF']}"]

    def as_nobody(self):
        """The words that run a command as an ordinary user."""
        return ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]

    def _spawn(self, name, *command):
        with (self.path / f"{name}.log").open("a") as log:
            self._processes[name] = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *map(str, command)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _kill(self, name):
        if process := self._processes.pop(name, None):
            process.kill()
            process.wait()

    @as_admin
    def configure(self, **settings):
        """Run with these lines in slurm.conf, starting afresh if they are not the present ones."""
        if settings == self.settings:
            return self
        for name in (*NODES, "controller"):
            self.crash(name)
        shutil.rmtree(self.path / "state", ignore_errors=True)
        (self.path / "state").mkdir()
        places = {
            "AuthInfo": f"socket={self.path}/munge.socket",
            "StateSaveLocation": self.path / "state",
            "SlurmdSpoolDir": self.path / "state/%n",
            "SlurmctldPidFile": self.path / "state/controller.pid",
            "SlurmdPidFile": self.path / "state/%n.pid",
            # Cgroups are named after job ids, and all clusters of this machine share them.
            "FirstJobId": int.from_bytes(os.urandom(2)) * 1000 + 1,
        }
        lines = [f"{name}={value}" for name, value in (DEFAULTS | places | settings).items()]
        (self.path / "slurm.conf").write_text("\n".join(lines) + TOPOLOGY)
        (self.path / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        limits = ("CgroupPlugin=cgroup/v1", "ConstrainRAMSpace=yes", "ConstrainSwapSpace=yes", "")
        (self.path / "cgroup.conf").write_text("\n".join(limits))
        self.start_controller()
        for node in NODES:
            self.boot(node)
        self.await_idle()
        self.settings = settings
        return self

    @as_admin
    def start_controller(self):
        self._spawn("controller", "slurmctld", "-D")
        until(lambda: subprocess.run(["scontrol", "ping"], capture_output=True).returncode == 0)

    @as_admin
    def stop_controller(self):
        self._processes["controller"].terminate()
        self._processes.pop("controller").wait()

    @as_admin
    def boot(self, node):
        script = f"""
            hostname {node}
            umount -l {self.cached}; bindfs -o {CACHING} {self.path}/server {self.cached}
            for folder in /dev/shm {self.local}; do mount -t tmpfs -o mode=1777 none $folder; done
            until ip link show eth0 >/dev/null 2>&1; do sleep 0.02; done
            ip link set lo up; ip address add {ADDRESSES[node]}/24 dev eth0; ip link set eth0 up
            slurmd -D -b -N {node} &
            while true; do sleep 3600 & wait $!; done
        """
        namespaces = ("--net", "--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")
        self._spawn(node, "unshare", *namespaces, "bash", "-c", script)
        init = until(psutil.Process(self._processes[node].pid).children)[0]
        subprocess.run(["ip", "link", "delete", f"to-{node}"], capture_output=True)
        address = f"02:00:00:77:01:0{node[-1]}"
        sh("ip", "link", "add", f"to-{node}", "type", "veth", "peer", "eth0", "address", address, "netns", init.pid)
        sh("ip", "link", "set", f"to-{node}", "master", "eth0", "up")

    def _init_of(self, node):
        return psutil.Process(self._processes[node].pid).children()[0]

    @as_admin
    def crash(self, name):
        """As a power cut would: its cable goes first, so that its peers hear nothing."""
        if name in NODES and name in self._processes:
            init = self._init_of(name)
            sh("ip", "link", "delete", f"to-{name}")
            init.kill()
            self._processes[name].wait()
        self._kill(name)

    def on(self, node):
        """The words that run a command on a node."""
        return ["nsenter", "--target", str(self._init_of(node).pid), "--net", "--uts", "--mount", "--pid"]

    def job_processes(self):
        """Everything on the nodes that is not their own machinery."""
        machinery = ("slurmd", "slurmstepd", "bindfs")
        found = []
        for node in NODES:
            for process in self._init_of(node).children(recursive=True):
                try:
                    command = process.cmdline()
                    if command and process.name() not in machinery and command != ["sleep", "3600"]:
                        found.append(process)
                except psutil.Error:
                    continue
        return found

    def jobs(self):
        return sh("squeue", "-h", "-o", "%i").split()

    def await_idle(self):
        until(lambda: sh("sinfo", "-h", "-p", "main", "-t", "idle", "-o", "%D %t") == "2 idle", every=0.1)

    @as_admin
    def preempt(self, nodes=2):
        """Take the nodes for a moment, from a partition of higher priority."""
        sh("sbatch", "-p", "main", "-N", nodes, "--exclusive", "-o", "/dev/null", "--wrap", "true")

    def lift_hold(self, job_id):
        """Skip the two minutes for which Slurm holds a job that it has requeued."""
        until(lambda: sh("squeue", "-h", "-j", job_id, "-o", "%T %r") == "PENDING BeginTime", every=0.1)
        # Slurm fails a job that restarts within the second in which it was requeued.
        requeued = int(sh("env", "SLURM_TIME_FORMAT=%s", "squeue", "-h", "-j", job_id, "-o", "%V"))
        until(lambda: time.time() > requeued + 1.1)
        sh("scontrol", "update", f"JobId={job_id}", "StartTime=now")

    def clear(self):
        if self.settings is not None and (jobs := self.jobs()):
            subprocess.run(["scancel", "--signal=KILL", "--full", *jobs], capture_output=True)
            subprocess.run(["scancel", *jobs], capture_output=True)
            until(lambda: not self.jobs())
        for path in self.small.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def close(self):
        for name in [*NODES, *self._processes]:
            self.crash(name)
        sh("umount", "-l", self.cached, self.small)
        self.public_python.close()
        sh("umount", "-l", "/etc/passwd", "/etc/group", "/etc/shadow")
        shutil.rmtree(self.path, ignore_errors=True)
        del os.environ["SLURM_CONF"]


def pytest_as_ordinary_user(arguments):
    """Runs pytest in a Python that the user can read. conftest.py becomes the user for the body of each test."""
    if why := PublicPython.obstacle():
        return why
    unshare(NEW_MOUNTS)
    with tempfile.TemporaryDirectory(prefix="tests-", dir="/var/tmp") as name:
        (folder := Path(name)).chmod(0o755)
        public = PublicPython(folder)
        try:
            python = public.make_environment(folder / "environment")
            command = [python, "-m", "pytest", f"--basetemp={folder}/tmp", "-p", "no:cacheprovider", *arguments]
            environment = os.environ | {"TEST_CLUSTER_USER": "owner", "PYTHONPATH": ""}
            return subprocess.call(command, cwd=public.checkout, env=environment)
        finally:
            public.close()


if __name__ == "__main__":
    if why := obstacle():
        sys.exit(why)
    if sys.argv[1:2] == ["--ordinary-user"]:
        sys.exit(pytest_as_ordinary_user(sys.argv[2:]))
    cluster = Cluster()
    try:
        cluster.configure()
        sys.exit(subprocess.call(sys.argv[1:]))
    finally:
        cluster.close()
