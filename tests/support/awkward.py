"""The second test site's cluster: that of tests/support/cluster.py, with the habits of real sites that get in the way.

tests/support/second_site.py lists those habits and starts the Python that this module needs.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from tests.support.cluster import ADDRESSES, DEFAULTS, USERS, Cluster
from tests.support.system import CHECKOUT, SECOND_SITE_FOLDER, acting_as, as_admin, sh, until

DEBIAN = SECOND_SITE_FOLDER / "debian"
# The hub's two users keep their runs in their homes, so the home that the nodes cannot write is a third user's.
USER, UID = "tester", 61003
SUBMIT_LIMIT = 30
OTHER_CLUSTER, OTHER_NODE = "elsewhere", "n3"
OTHER_TOPOLOGY = f"""
NodeName={OTHER_NODE} NodeAddr={ADDRESSES[OTHER_NODE]} CPUs=4 RealMemory=8000 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES MaxTime=2-00:00:00 PreemptMode=OFF
"""
# Slurm runs the first as the user before each task, and the second as root on each node when a job ends.
TASK_PROLOG = """#!/bin/sh
folder={local}/$SLURM_JOB_ID
/bin/mkdir -p -m 700 "$folder"
echo "export TMPDIR=$folder"
echo "export SLURM_TMPDIR=$folder"
"""
EPILOG = """#!/bin/sh
/bin/rm -rf "{local}/${{SLURM_JOB_ID:?}}"
exit 0
"""


def answer(*words):
    """What a command prints, or None if it fails."""
    done = subprocess.run(words, capture_output=True, text=True)
    return None if done.returncode else done.stdout.strip()


def sacctmgr(*words):
    return sh("sacctmgr", "--immediate", *words)


def new_folder(parent):
    """No host has looked for its name before, so none has cached that it is missing."""
    (folder := Path(tempfile.mkdtemp(prefix="test-", dir=parent))).chmod(0o755)
    return folder


class AwkwardCluster(Cluster):
    @property
    def briefly_cached(self):
        """Like `cached`, but for one second, so that the files by which a test signals to a job stay quick."""
        return self.path / "brief"

    @property
    def home(self):
        """The home of the user who runs the tests. The nodes cannot write to it."""
        return self.path / USER

    @property
    def plain(self):
        """A folder of that user which all hosts share, with no caches and with locks."""
        return self.path / "plain"

    def __init__(self):
        super().__init__()
        for folder in (self.home, self.plain):
            folder.mkdir()
            os.chown(folder, UID, UID)
        for name, script in {"task-prolog": TASK_PROLOG, "epilog": EPILOG}.items():
            (self.path / name).write_text(script.format(local=self.local))
            (self.path / name).chmod(0o755)
        # This stands in for ssh. Only the user's group can run it, and the mount exists on these hosts alone.
        (private := self.path / "private").mkdir()
        sh("mount", "-t", "tmpfs", "-o", f"mode=750,gid={UID}", "none", private)
        self._nsenter = Path(shutil.copy(shutil.which("nsenter"), private))
        self._nsenter.chmod(0o4755)
        self._site_settings = {
            "ProctrackType": "proctrack/linuxproc",
            "MaxArraySize": 11,
            "GraceTime": 20,
            "TaskProlog": self.path / "task-prolog",
            "Epilog": self.path / "epilog",
            "AccountingStorageType": "accounting_storage/slurmdbd",
            "AccountingStorageHost": "login",
            "AccountingStoragePass": self.path / "munge.socket",
            "AccountingStorageEnforce": "associations,limits,qos",
        }
        self._registered = set()

    def _caches(self):
        return super()._caches() | {self.briefly_cached: 1}

    def _mounting(self, folder):
        refusing = [sys.executable, "-I", "-S", CHECKOUT / "tests/support/without_locks.py"]
        return [*refusing, *super()._mounting(folder), "--multithreaded", "--enable-lock-forwarding"]

    def _accounts(self):
        return super()._accounts() | {USER: (UID, self.home)}

    def _node_mounts(self, node):
        yield from super()._node_mounts(node)
        yield ["mount", "--bind", "--read-only", self.home, self.home]
        # Debian's installer writes a host's own name like this.
        yield ["mount", "--bind", self._write_hosts(f"hosts-{node}", ADDRESSES | {node: "127.0.1.1"}), "/etc/hosts"]
        if node == OTHER_NODE:
            # Jobs inherit SLURM_CONF from the login host, and must find their own cluster there.
            yield ["mount", "--bind", self.path / "other.conf", self.path / "slurm.conf"]

    def on(self, node):
        """The words that run a command on a node, as the user who asks for them."""
        return [str(self._nsenter), *super().on(node)[1:], f"--setuid={os.getuid()}", f"--setgid={os.getuid()}"]

    @as_admin
    def configure(self, **settings):
        settings = self._site_settings | settings
        if not self._registered:
            # sacctmgr learns from slurm.conf where slurmdbd is.
            self._write_configuration(self.path / "slurm.conf", self.path / "state", "\n", settings)
            self._start_accounting()
            self._register(DEFAULTS["ClusterName"])
        return super().configure(**settings)

    def _start_accounting(self):
        data, socket = self.path / "private/database", self.path / "private/database.socket"
        shutil.copytree(DEBIAN / "empty-database", data)
        # slurmdbd would make its database itself, but some MariaDB clients then refuse every answer.
        (data / "slurm_acct_db").mkdir()
        places = [f"--basedir={DEBIAN}/usr", f"--datadir={data}", f"--socket={socket}", f"--tmpdir={data.parent}"]
        # The cluster has a network of its own, so the database needs no password.
        access = ["--user=root", "--bind-address=127.0.0.1", "--skip-grant-tables"]
        sizes = ["--innodb-log-file-size=8M", "--innodb-buffer-pool-size=32M"]
        self._spawn("database", DEBIAN / "usr/sbin/mariadbd", "--no-defaults", *places, *access, *sizes)
        until(socket.exists)
        settings = {
            "AuthInfo": f"socket={self.path}/munge.socket",
            "DbdHost": "login",
            "SlurmUser": "root",
            "PidFile": self.path / "slurmdbd.pid",
            "StorageType": "accounting_storage/mysql",
            "StorageHost": "127.0.0.1",
            "StorageUser": "root",
        }
        (file := self.path / "slurmdbd.conf").touch(0o600)
        file.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        self._spawn("accounting", DEBIAN / "usr/sbin/slurmdbd", "-D")
        until(lambda: answer("sacctmgr", "--noheader", "list", "qos"), every=0.1)
        sacctmgr("modify", "qos", "normal", "set", f"MaxSubmitJobsPerUser={SUBMIT_LIMIT}")

    def _register(self, name):
        """Make a cluster known to accounting, and let every user submit to it."""
        if name not in self._registered:
            sacctmgr("add", "cluster", name)
            sacctmgr("add", "account", "research", f"Cluster={name}")
            users = ",".join([USER, *USERS, "nobody"])
            sacctmgr("add", "user", users, "Account=research", f"Cluster={name}", "DefaultQOS=normal")
            self._registered.add(name)

    @contextmanager
    def submit_limit(self, jobs):
        """For a while, a user may have only this many jobs in the queue. Each task of an array counts."""
        self._set_submit_limit(jobs)
        try:
            yield
        finally:
            self._set_submit_limit(SUBMIT_LIMIT)

    @as_admin
    def _set_submit_limit(self, jobs):
        def is_in_force():
            return f"MaxSubmitJobsPU={jobs}(" in sh("scontrol", "show", "assoc_mgr", "flags=qos")

        # The controller shows the limit only beside a user who has had a job.
        sh("scancel", sh("sbatch", "--parsable", "--hold", "--output=/dev/null", "--wrap=true"))
        sacctmgr("modify", "qos", "normal", "set", f"MaxSubmitJobsPerUser={jobs}")
        until(is_in_force, every=0.1)

    @contextmanager
    def another_cluster(self):
        """Yields the name of a cluster that has the one node n3, and shares this one's files and accounting."""
        try:
            self._start_other()
            yield OTHER_CLUSTER
        finally:
            self._stop_other()

    @as_admin
    def _start_other(self):
        self._register(OTHER_CLUSTER)
        settings = self.settings | {"ClusterName": OTHER_CLUSTER, "SlurmctldPort": 6827}
        self._write_configuration(self.path / "other.conf", self.path / "other-state", OTHER_TOPOLOGY, settings)
        self._spawn("other-controller", "slurmctld", "-D", "-f", self.path / "other.conf")
        asking = ["sinfo", f"--clusters={OTHER_CLUSTER}", "--noheader", "--format=%t"]
        until(lambda: answer(*asking), every=0.1)
        self.boot(OTHER_NODE)
        until(lambda: (answer(*asking) or "").endswith("idle"), every=0.1)

    @as_admin
    def _stop_other(self):
        # Ending its jobs first leaves no cgroups behind, and no job that accounting thinks is still running.
        where = f"--clusters={OTHER_CLUSTER}"

        def jobs():
            lines = (answer("squeue", where, "--noheader", "--format=%i") or "").splitlines()
            return [line for line in lines if not line.startswith("CLUSTER")]

        try:
            if left := jobs():
                answer("scancel", where, "--signal=KILL", "--full", *left)
                answer("scancel", where, *left)
                until(lambda: not jobs(), every=0.1)
        finally:
            self.crash(OTHER_NODE)
            self.crash("other-controller")

    @as_admin
    def close(self):
        sh("umount", "-l", self.path / "private")
        super().close()


@contextmanager
def being(name, uid):
    with acting_as(uid), mock.patch.dict(os.environ, USER=name, LOGNAME=name):
        yield


@contextmanager
def logged_in():
    """This process is the ordinary user on the login host of a fresh site. Slurm starts with `configure`."""
    cluster = AwkwardCluster()
    try:
        with being(USER, UID):
            os.environ["HOME"] = str(cluster.home)
            yield cluster
    finally:
        cluster.close()


if __name__ == "__main__":
    with logged_in() as site:
        site.configure()
        sys.exit(subprocess.call(sys.argv[1:], cwd=new_folder(site.cached)))
