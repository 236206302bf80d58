"""Where this task stands in its job."""

import hashlib
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

from notebook_slurm.backends import setup_lines
from notebook_slurm.lifecycle.events import Attempt, Submission
from notebook_slurm.store.folder import RunFolder
from notebook_slurm.store.history import StoredHistory


@dataclass(frozen=True)
class Task:
    job_id: str
    restart: int
    rank: int
    local_rank: int
    node_rank: int
    nodes: str
    # These two are set if the setup lines changed them.
    working_folder: str | None = None
    master_address: str | None = None

    @classmethod
    def of_this_process(cls, local: bool) -> "Task":
        env = os.environ
        from_setup = (env.get(setup_lines.WORKING_FOLDER), env.get("MASTER_ADDR"))
        if local:
            rank, restart = int(env["SUBMITIT_LOCAL_GLOBALID"]), int(env["NBSLURM_RESTART_COUNT"])
            return cls(env["SUBMITIT_LOCAL_JOB_ID"], restart, rank, rank, 0, socket.gethostname(), *from_setup)
        numbers = (int(env.get(f"SLURM_{name}", 0)) for name in ("RESTART_COUNT", "PROCID", "LOCALID", "NODEID"))
        restart, rank, local_rank, node_rank = numbers
        # An array's last element has the array's own id, which would name them all.
        in_array = "SLURM_ARRAY_TASK_ID" in env
        job_id = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}" if in_array else env["SLURM_JOB_ID"]
        return cls(job_id, restart, rank, local_rank, node_rank, env["SLURM_JOB_NODELIST"], *from_setup)


def run_folder(argument: str) -> RunFolder:
    """Return the folder that the job script names, which in an array depends on the element."""
    if pattern := re.search(r"%(\d?)a$", argument):  # filled in as Slurm fills in the log's path
        argument = argument[: pattern.start()] + os.environ["SLURM_ARRAY_TASK_ID"].zfill(int(pattern[1] or 0))
    return RunFolder(Path(argument))


def node_share(submission: Submission) -> tuple[int, int]:
    """Return the CPUs and the bytes that the job has on this node. The bytes are 0 where nothing limits them."""
    env = {} if submission.local else os.environ
    asked = submission.options.get("cpus_per_task", 0) * submission.tasks // submission.nodes
    cpus = int(env.get("SLURM_CPUS_ON_NODE", asked or len(os.sched_getaffinity(0))))
    return cpus, (int(env.get("SLURM_MEM_PER_NODE", 0)) or int(env.get("SLURM_MEM_PER_CPU", 0)) * cpus) << 20


def _folder_on_node(key: str) -> Path:
    """Its path is short, because sockets are made deep inside it."""
    parent = os.environ.get("TMPDIR", "")
    name = "nbs-" + hashlib.sha256(key.encode()).hexdigest()[:10]
    return Path(parent if len(parent) <= 20 and os.access(parent, os.W_OK) else "/tmp", name).absolute()


def scratch_folder(attempt: Attempt, task: Task) -> Path:
    """Return the task's own folder on this node, which its supervisor removes."""
    return _folder_on_node(f"{attempt.token} {task.rank}")


def package_copy_folder(attempt: Attempt, task: Task) -> Path:
    """Return the folder for the copy of this package that the node's tasks share."""
    return _folder_on_node(f"{attempt.token} package {task.node_rank}")


def torchrun_environment(task: Task, history: StoredHistory, attempt: Attempt) -> dict[str, str]:
    """Return the variables that torchrun would set. Lightning reads them too, in preference to Slurm's variables."""
    submission = history.submission
    variables = {
        "RANK": task.rank,
        "ROLE_RANK": task.rank,
        "LOCAL_RANK": task.local_rank,
        "GROUP_RANK": task.node_rank,
        "WORLD_SIZE": submission.tasks,
        "ROLE_WORLD_SIZE": submission.tasks,
        "LOCAL_WORLD_SIZE": submission.tasks // submission.nodes,
        "GROUP_WORLD_SIZE": submission.nodes,
        "ROLE_NAME": "default",
        "MASTER_ADDR": attempt.address,
        "MASTER_PORT": attempt.torch_port,
        "TORCHELASTIC_RUN_ID": history.folder.id,
        "TORCHELASTIC_RESTART_COUNT": attempt.number - 1,
        "TORCHELASTIC_MAX_RESTARTS": submission.max_requeues,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    return {name: str(value) for name, value in variables.items()}


def cpus_of_task(submission: Submission) -> int | None:
    """Return how many CPUs each task was given, or None for a local run that may use them all."""
    cpus: int | None = submission.options.get("cpus_per_task")
    if cpus is None and not submission.local:
        return int(os.environ.get("SLURM_CPUS_ON_NODE", 1)) * submission.nodes // submission.tasks
    return cpus


def default_environment(history: StoredHistory) -> dict[str, str]:
    """Return the variables to set where the user has not."""
    submission = history.submission
    defaults = {"MPLBACKEND": "agg", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    cpus = cpus_of_task(submission)
    # Without it each task starts a thread per core of the node, however few it was given.
    if cpus is not None or submission.tasks > 1:
        defaults["OMP_NUM_THREADS"] = str(cpus or 1)
    return defaults
