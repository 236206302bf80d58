"""A real two-node Slurm cluster on one machine, with no accounting database.

The calling process becomes the host `login`. The nodes `n1` and `n2` each have their own network, host name,
processes and mounts. No host has a route to anything but the other two, and all of it ends with the caller.

    python -m tests.support.cluster COMMAND...      runs a command on the login host of a fresh cluster

This is the first test site. The second one (tests/support/second_site.py) builds on it.
"""

import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.public_python import PublicPython
from tests.support.system import (
    CHECKOUT,
    IS_SECOND_SITE,
    NEW_HOST_NAME,
    NEW_MOUNTS,
    NEW_NETWORK,
    as_admin,
    obstacle,
    sh,
    unshare,
    until,
)

__all__ = [
    "ADDRESSES",
    "CHECKOUT",
    "IS_SECOND_SITE",
    "NODES",
    "USERS",
    "Cluster",
    "as_admin",
    "obstacle",
    "sh",
    "until",
]

# Only the second site ever boots n3, as the node of another cluster.
ADDRESSES = {"login": "10.77.0.1", "n1": "10.77.0.11", "n2": "10.77.0.12", "n3": "10.77.0.13"}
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
NodeName=n[1-2] NodeAddr=10.77.0.[11-12] CPUs=4 RealMemory=8000 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES MaxTime=2-00:00:00 PriorityTier=10 PreemptMode=OFF
PartitionName=debug Nodes=ALL MaxTime=10 PriorityTier=10 PreemptMode=OFF
PartitionName=scavenger Nodes=ALL MaxTime=1-00:00:00 PriorityTier=1 PreemptMode=REQUEUE GraceTime={grace}
PartitionName=spot Nodes=ALL MaxTime=1-00:00:00 PriorityTier=1 PreemptMode=CANCEL GraceTime={grace}
"""
# They exist on the cluster's hosts alone.
USERS = {"owner": 61001, "other": 61002}


class Cluster:
    def __init__(self):
        self.path = Path(tempfile.mkdtemp(prefix="slurm-", dir="/var/tmp"))
        self.path.chmod(0o755)
        self.local = self.path / "local"  # every host has its own
        self.cached = self.path / "cached"  # shared, but every host caches sizes and missing names, as on NFS
        self.small = self.path / "small"  # shared, and soon full
        self.homes = self.path / "homes"
        self.settings = None  # those that differ from DEFAULTS, once Slurm runs
        self._processes = {}
        self._become_login_host()

    def _become_login_host(self):
        unshare(NEW_MOUNTS | NEW_HOST_NAME | NEW_NETWORK)
        socket.sethostname("login")
        for folder in (self.local, self.small, *self._caches(), *map(self._server_of, self._caches())):
            folder.mkdir()
            folder.chmod(0o1777)
        sh("mount", "--bind", self._write_hosts("hosts", ADDRESSES), "/etc/hosts")
        sh("mount", "--bind", "/dev/null", "/etc/resolv.conf")
        sh("mount", "-t", "tmpfs", "-o", "size=32m", "none", self.small)
        # A node sees the mounts that are there when it boots.
        self.public_python = PublicPython(self.path / "public")
        self._add_users()
        sh("ip", "link", "set", "lo", "up")
        sh("ip", "link", "add", "eth0", "address", "02:00:00:77:00:01", "type", "bridge")
        sh("ip", "address", "add", ADDRESSES["login"] + "/24", "dev", "eth0")
        sh("ip", "link", "set", "eth0", "up")
        for folder in self._caches():
            self._spawn(folder.name, *self._mounting(folder), "-f")
            until(folder.is_mount)
        sh("mungekey", f"--keyfile={self.path}/munge.key")
        files = [f"--{name}-file={self.path}/munge.{name}" for name in ("key", "pid", "seed")]
        self._spawn("munge", "munged", "--foreground", "--force", f"--socket={self.path}/munge.socket", *files)
        until((self.path / "munge.socket").exists)
        os.environ["SLURM_CONF"] = str(self.path / "slurm.conf")

    def _write_hosts(self, name, addresses):
        lines = ["127.0.0.1 localhost", *(f"{address} {host}" for host, address in addresses.items()), ""]
        (self.path / name).write_text("\n".join(lines))
        return self.path / name

    def _caches(self):
        """The folders that each host mounts for itself, and for how many seconds it trusts what it has seen there."""
        return {self.cached: 30}

    def _server_of(self, folder):
        return self.path / f"{folder.name}-server"

    def _mounting(self, folder):
        """The words that mount one of the caching folders on a host."""
        options = ",".join(f"{kind}_timeout={self._caches()[folder]}" for kind in ("attr", "entry", "negative"))
        return ["bindfs", "-o", options, self._server_of(folder), folder]

    def _accounts(self):
        """Each user's id and home."""
        return {name: (uid, self.homes / name) for name, uid in USERS.items()}

    def _add_users(self):
        accounts = self._accounts().items()
        added = {
            "passwd": [f"{name}:x:{uid}:{uid}::{home}:/bin/bash" for name, (uid, home) in accounts],
            "group": [f"{name}:x:{uid}:" for name, (uid, _) in accounts],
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
                ["setpriv", "--regid=0", "--clear-groups", "--pdeathsig", "KILL", *map(str, command)],
                cwd="/",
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
        """Run with these lines in slurm.conf, starting afresh if they are not the present ones.

        `GraceTime` goes on the partitions whose jobs can be preempted.
        """
        settings = {name: value for name, value in settings.items() if value != DEFAULTS.get(name)}
        if settings == self.settings:
            return self
        self.settings = None
        for name in (*NODES, "controller"):
            self.crash(name)
        self._write_configuration(self.path / "slurm.conf", self.path / "state", TOPOLOGY, settings)
        (self.path / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        limits = ("CgroupPlugin=cgroup/v1", "ConstrainRAMSpace=yes", "ConstrainSwapSpace=yes", "")
        (self.path / "cgroup.conf").write_text("\n".join(limits))
        self.start_controller()
        for node in NODES:
            self.boot(node)
        self.await_idle()
        self.settings = settings
        return self

    def _write_configuration(self, file, state, topology, settings):
        """Write a slurm.conf, and empty the folder in which that cluster keeps its state."""
        shutil.rmtree(state, ignore_errors=True)
        state.mkdir()
        places = {
            "AuthInfo": f"socket={self.path}/munge.socket",
            "StateSaveLocation": state,
            "SlurmdSpoolDir": state / "%n",
            "SlurmctldPidFile": state / "controller.pid",
            "SlurmdPidFile": state / "%n.pid",
            # Cgroups are named after job ids, and all clusters of this machine share them.
            "FirstJobId": int.from_bytes(os.urandom(2)) * 1000 + 1,
        }
        settings = DEFAULTS | places | settings
        topology = topology.format(grace=settings.pop("GraceTime", 0))
        file.write_text("\n".join(f"{name}={value}" for name, value in settings.items()) + topology)

    @as_admin
    def start_controller(self):
        self._spawn("controller", "slurmctld", "-D")
        until(lambda: subprocess.run(["scontrol", "ping"], capture_output=True).returncode == 0)

    @as_admin
    def stop_controller(self):
        self._processes["controller"].terminate()
        self._processes.pop("controller").wait()

    def _node_mounts(self, node):
        """The commands by which a booting node comes to see other files than the login host does."""
        for folder in self._caches():
            yield ["umount", "-l", folder]
            yield self._mounting(folder)
        for folder in ("/dev/shm", self.local):
            yield ["mount", "-t", "tmpfs", "-o", "mode=1777", "none", folder]

    @as_admin
    def boot(self, node):
        script = f"""
            hostname {node}
            {" && ".join(shlex.join(map(str, words)) for words in self._node_mounts(node))} || exit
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
        if name in ADDRESSES and name in self._processes:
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

    @as_admin
    def lift_hold(self, job_id):
        """Skip the two minutes for which Slurm holds a job that it has requeued."""
        until(lambda: sh("squeue", "-h", "-j", job_id, "-o", "%T %r") == "PENDING BeginTime", every=0.1)
        # Slurm fails a job that restarts within the second in which it was requeued.
        requeued = int(sh("env", "SLURM_TIME_FORMAT=%s", "squeue", "-h", "-j", job_id, "-o", "%V"))
        until(lambda: time.time() > requeued + 1.1)
        sh("scontrol", "update", f"JobId={job_id}", "StartTime=now")

    @as_admin
    def clear(self):
        if self.settings is not None and (jobs := self.jobs()):
            subprocess.run(["scancel", "--signal=KILL", "--full", *jobs], capture_output=True)
            subprocess.run(["scancel", *jobs], capture_output=True)
            until(lambda: not self.jobs())
        for path in self.small.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    @as_admin
    def close(self):
        for name in [*NODES, *self._processes]:
            self.crash(name)
        sh("umount", "-l", *self._caches(), self.small)
        self.public_python.close()
        sh("umount", "-l", "/etc/passwd", "/etc/group", "/etc/shadow")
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
