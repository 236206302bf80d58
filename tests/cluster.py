"""A real two-node Slurm cluster on one machine, with no accounting database.

The calling process becomes the host `login`. The nodes `n1` and `n2` each have their own network, host name,
processes and mounts. No host has a route to anything but the other two, and all of it ends with the caller.

    python -m tests.cluster COMMAND...      runs a command on the login host of a fresh cluster
"""

import ctypes
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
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


class Cluster:
    def __init__(self):
        self.path = Path(tempfile.mkdtemp(prefix="slurm-", dir="/var/tmp"))
        self.path.chmod(0o755)
        self.local = self.path / "local"  # every host has its own
        self.cached = self.path / "cached"  # shared, but every host caches sizes and missing names, as on NFS
        self.small = self.path / "small"  # shared, and soon full
        self.settings = None
        self._processes = {}
        self._become_login_host()

    def _become_login_host(self):
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.unshare(NEW_MOUNTS | NEW_HOST_NAME | NEW_NETWORK):
            raise OSError(ctypes.get_errno(), "unshare")
        socket.sethostname("login")
        for folder in (self.local, self.cached, self.small, self.path / "server"):
            folder.mkdir()
        hosts = ["127.0.0.1 localhost", *(f"{address} {name}" for name, address in ADDRESSES.items())]
        (self.path / "hosts").write_text("\n".join(hosts) + "\n")
        sh("mount", "--make-rprivate", "/")
        sh("mount", "--bind", self.path / "hosts", "/etc/hosts")
        sh("mount", "--bind", "/dev/null", "/etc/resolv.conf")
        sh("mount", "-t", "tmpfs", "-o", "size=32m", "none", self.small)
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

    def start_controller(self):
        self._spawn("controller", "slurmctld", "-D")
        until(lambda: subprocess.run(["scontrol", "ping"], capture_output=True).returncode == 0)

    def stop_controller(self):
        self._processes["controller"].terminate()
        self._processes.pop("controller").wait()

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
        shutil.rmtree(self.path, ignore_errors=True)
        del os.environ["SLURM_CONF"]


if __name__ == "__main__":
    if why := obstacle():
        sys.exit(why)
    cluster = Cluster()
    try:
        cluster.configure()
        sys.exit(subprocess.call(sys.argv[1:]))
    finally:
        cluster.close()
