"""What a session has room for, and what a run takes over from it."""

import time
from collections.abc import Iterator

from notebook_slurm import installation
from notebook_slurm.backends.choosing import placed
from notebook_slurm.config import secrets, values
from notebook_slurm.config.layout import plan
from notebook_slurm.config.options import MEMORY, SBATCH, Options, asks_for_gpus, combine, flag, split_gres
from notebook_slurm.lifecycle.kinds import TRAITS, Kind
from notebook_slurm.store.history import StoredHistory
from notebook_slurm.ui.views.summary import counted, until

_TASKS = ("ntasks", "ntasks_per_node")
_COUNTED = {
    "nodes",
    *_TASKS,
    "gpus",
    "gpus_per_node",
    "gpus_per_task",
    "gres",
    "cpus_per_task",
    "cpus_per_gpu",
    *MEMORY,
}
_OF_NO_CONSEQUENCE = {
    "job_name",
    "gpu_bind",
    "comment",
    "mail_type",
    "mail_user",
    "requeue",
    "no_requeue",
    "chdir",
    "time",
    "time_min",
}
_OF_ONE_JOB = {"job_name", "hold", "begin", "dependency", "deadline"}


def allocation(options: Options) -> Options:
    """Return the options that a run takes over from a session or from its parent."""
    kept = (SBATCH.keys() - _OF_ONE_JOB) | {
        "setup",
        "python",
        "wrapper",
        "local",
        "sbatch_args",
        "srun_args",
        "interface",
    }
    return {name: value for name, value in options.items() if name in kept}


def _cpus_per_node(session: StoredHistory) -> int | None:
    """Return the session's CPUs on each node, or None for all of this machine's."""
    options = session.submission.options
    layout = plan(options, Kind.FIT)
    asked = (
        options.get("cpus_per_task", 0) * layout.tasks_per_node or options.get("cpus_per_gpu", 0) * layout.gpus_per_node
    )
    if asked or session.submission.local:
        return asked or None
    return session.session.capacity.cpus if session.session.capacity else layout.tasks_per_node


def _bytes_per_node(options: Options, cpus: int, gpus: int) -> int:
    counts = dict(zip(MEMORY, (1, cpus, gpus), strict=True))
    return sum(values.megabytes(options.get(name, 0)) * count for name, count in counts.items()) << 20


def inherited_options(session: StoredHistory, kind: Kind, call: Options) -> Iterator[Options]:
    """Yield what a run takes from the session unless it says otherwise: first one node, if that is usual, then all."""
    options = session.submission.options
    layout, inherited = plan(options, Kind.FIT), allocation(options)
    gpus = f"{layout.gpu_type}:{layout.gpus_per_node}".lstrip(":") if layout.gpus else None
    has_own_size = asks_for_gpus(call) or call.keys() & _TASKS
    takes_tasks = TRAITS[kind].has_task_per_gpu and options.keys() & _TASKS and not has_own_size
    inherited = combine(inherited, {"gpus_per_node": gpus}) | {"gpus_per_node": gpus}
    inherited = {name: value for name, value in inherited.items() if name not in ("ntasks", "cpus_per_gpu")}
    inherited |= {
        "ntasks_per_node": layout.tasks_per_node if takes_tasks else None,
        "cpus_per_task": _cpus_per_node(session),
    }
    if has_own_size or TRAITS[kind].prefers_one_node:
        yield inherited | {"nodes": 1}
    yield inherited | {"nodes": layout.nodes}


def _too_large(session: StoredHistory, kind: Kind, options: Options) -> str | None:
    ours, capacity = session.submission.options, session.session.capacity
    needs, has, cpus = plan(options, kind), plan(ours, Kind.FIT), _cpus_per_node(session)
    needed_cpus = (
        options.get("cpus_per_gpu", 0) * needs.gpus_per_node or options.get("cpus_per_task", 1) * needs.tasks_per_node
    )
    for needed, there, noun in (
        (needs.nodes, has.nodes, "node"),
        (needs.gpus_per_node, has.gpus_per_node, "GPU"),
        (needed_cpus, cpus or needed_cpus, "CPU"),
    ):
        if needed > there and not (noun == "GPU" and ours["local"] and not has.gpus):  # it sees all of this machine's
            where = "" if noun == "node" else " on a node"
            return f"it needs {counted(needed, noun)}{where}, and the session has {there}"
    if needs.gpus and needs.gpu_type not in ("", has.gpu_type):
        return f"it needs GPUs of type {needs.gpu_type}"
    if not session.submission.local and any(options.get(name) not in (None, ours.get(name)) for name in MEMORY):
        memory = _bytes_per_node(ours, cpus or 1, has.gpus_per_node) or (capacity.memory if capacity else 0)
        if not 0 < _bytes_per_node(options, needed_cpus, needs.gpus_per_node) <= memory:
            return "it needs more memory than the session is known to have"
    return None


def misfit(
    session: StoredHistory, kind: Kind, options: Options, call: Options, python: str, withheld: list[str]
) -> str | None:
    """Return why the run cannot go to the session, or None if it can."""
    if session.spec.installation != installation.STAMP and python == session.spec.python:
        return "notebook-slurm has been upgraded since the session began"
    ours, theirs = allocation(session.submission.options), placed(options)
    # A setting that the session shares is honoured by the session's own job.
    if call.get("mail_type") or theirs.get("mail_type") not in (None, ours.get("mail_type")):
        return "Slurm sends mail only about a job, and --mail-type asks for that"
    for name in sorted((allocation(theirs).keys() | (theirs.keys() & _OF_ONE_JOB)) - _COUNTED - _OF_NO_CONSEQUENCE):
        if (theirs[name] or None) != (ours.get(name) or None):
            return f"its {flag(name)} is not the session's"
    if split_gres(theirs.get("gres", ""))[1] not in (None, split_gres(ours.get("gres", ""))[1]):
        return "its --gres is not the session's"
    if "python" not in theirs and python != session.spec.python:
        return "the session has another Python"
    if changed := secrets.changed(withheld, session.session.secret_tags, salt=str(session.spec.created)):
        return f"{changed[0]} has been set since the session began, and a secret cannot be passed on through a file"
    deadline = session.attempt and session.attempt.deadline
    if call.get("time") and deadline and not 0 < values.seconds(call["time"]) <= deadline - time.time():
        return f"it asks for more time than the {until(deadline)} that the session has left"
    return _too_large(session, kind, options)
