"""The process that has the libraries imported and has not touched CUDA. Each run's supervisors are forks of it."""

import dataclasses
import gc
import importlib
import os
import signal
import sys
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import psutil

from notebook_slurm.lifecycle.events import Submission
from notebook_slurm.payload.trainers import FAMILIES
from notebook_slurm.private import python
from notebook_slurm.runtime import gpus
from notebook_slurm.runtime.supervisor import orphans
from notebook_slurm.runtime.supervisor.main import main as supervise
from notebook_slurm.runtime.task import Task, node_share
from notebook_slurm.runtime.worker.link import SHIELDED
from notebook_slurm.store.files.patience import SERVER_FAULTS, patiently
from notebook_slurm.store.folder import RunFolder, Spec
from notebook_slurm.store.history import StoredHistory
from notebook_slurm.workloads.session import messages

# Ray is not among them: it reads a sweep's settings as it is imported.
_OURS = ["runtime.leader.main", "backends.jobs", "workloads.function", "workloads.script", "workloads.cell"]
_OURS += ["workloads.steps.loops", "workloads.steps.code_between", "workloads.fit", "frameworks.lightning.in_cell"]
_ON_FIRST_USE = ["lightning.pytorch.plugins.environments", "torch.utils.tensorboard", "rich._emoji_codes"]


def _import(libraries: list[str]) -> str | None:
    """Import all that runs will need. If a library starts a GPU, stop there and return its name."""
    gpus.keep_forks_usable()
    for name in (*(f"notebook_slurm.{name}" for name in _OURS), "torch._dynamo", FAMILIES[0], *libraries):
        try:
            importlib.import_module(name)
        except Exception as error:
            print(f"[nbslurm] {name} could not be imported ahead of the runs: {error}")
        if gpus.forks_cannot_use_them():
            return name
    for name in _ON_FIRST_USE:
        with suppress(Exception):  # these only save time, and a run that needs one gets the error itself
            importlib.import_module(name)
    from notebook_slurm.frameworks.lightning.private import warm_up

    for family in set(FAMILIES) & sys.modules.keys():
        warm_up(family)
    from notebook_slurm.resume.reachable import is_users_module

    for name in list(sys.modules):
        is_users_module(name)  # it keeps its answers
    python.keep_temporary_folders()
    gc.freeze()  # or each fork's collections would copy every page
    return None


def _take_environment(session: Spec, run: Spec) -> None:
    """Apply what the kernel has changed since the session began. The rest stays as the session's `setup` left it."""
    for name in {*session.environment, *session.withheld} - {*run.environment, *run.withheld}:
        os.environ.pop(name, None)
    for name, value in run.environment.items():
        if value != (before := session.environment.get(name)):
            now = os.environ.get(name, "")
            # `setup` may have added to the old value, as to PATH.
            os.environ[name] = now.replace(before, value, 1) if before and before in now else value


def _take_share(submission: Submission, task: Task) -> None:
    """Make Slurm's variables describe this task of this run."""
    for name in os.environ.keys() & gpus.VISIBLE_DEVICES if submission.gpus or not submission.local else ():
        os.environ[name] = ",".join(os.environ[name].split(",")[: submission.gpus // submission.nodes])
    if not submission.local:
        per_node = submission.tasks // submission.nodes
        numbers = {"PROCID": task.rank, "LOCALID": task.local_rank, "NTASKS_PER_NODE": per_node}
        numbers |= {"NTASKS": submission.tasks, "NPROCS": submission.tasks, "NNODES": submission.nodes}
        if cpus := submission.options.get("cpus_per_task"):
            numbers["CPUS_PER_TASK"] = cpus
        os.environ.update({f"SLURM_{name}": str(number) for name, number in numbers.items()})


def _stand_by(session: Spec, orders: Connection) -> NoReturn:
    """Wait to be told of a task, and become its supervisor."""
    # Unless the kernel's streams replace them, as they do when it has these libraries imported.
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    libraries, pid = set(sys.modules), os.getpid()
    try:
        with orders:
            path, number, task = orders.recv()
    except EOFError:
        os._exit(0)
    history = patiently(lambda: StoredHistory(RunFolder(Path(path))), only=SERVER_FAULTS)
    _take_environment(session, history.spec)
    _take_share(history.submissions[number], task)
    status = supervise(path, number, task)
    if os.getpid() == pid:
        os._exit(status)
    python.exit_fork(status, libraries)


def serve(pipe: Connection, session: StoredHistory, node: Task, libraries: list[str]) -> NoReturn:
    """Start each run's tasks on this node, and say when they and all that they started are gone."""

    def fork() -> tuple[int, Connection]:
        theirs, ours = Pipe(duplex=False)
        if (pid := os.fork()) == 0:
            pipe.close()
            ours.close()
            _stand_by(session.spec, theirs)
        theirs.close()
        return pid, ours

    signal.pthread_sigmask(signal.SIG_BLOCK, {*SHIELDED, signal.SIGINT})
    orphans.adopt()
    # Thread pools are sized on import, and a run can then only take fewer.
    users_threads = psutil.Process().environ().get("OMP_NUM_THREADS")
    os.environ["OMP_NUM_THREADS"] = users_threads or str(node_share(session.submission)[0])
    if starts_a_gpu := _import(libraries):
        pipe.send(messages.ImportStartsGpu(starts_a_gpu))  # the session starts another process, without it
        os._exit(0)
    if not users_threads:
        del os.environ["OMP_NUM_THREADS"]
    while True:
        spare, pids = fork(), []  # ahead of time, since a fork of so large a process takes a while
        try:
            pipe.send(messages.Ready())
            run: messages.StartRun = pipe.recv()
        except (EOFError, OSError):
            os._exit(0)
        for local_rank in range(run.tasks_per_node):
            pid, orders = fork() if local_rank else spare
            rank = node.node_rank * run.tasks_per_node + local_rank
            with suppress(BrokenPipeError), orders:  # it was killed, and the session then fails the run
                orders.send(
                    (
                        run.path,
                        run.submission,
                        dataclasses.replace(node, rank=rank, local_rank=local_rank, nodes=run.nodes),
                    )
                )
            pids.append(pid)
        pipe.send(messages.TasksStarted(pids))
        for pid in pids:
            os.waitpid(pid, 0)
        orphans.kill_all()
        orphans.reap_all()
