"""What a session has room for, and what a run takes over from it."""

import time
from collections.abc import Iterator

from notebook_slurm.backends.choosing import placed
from notebook_slurm.config import secrets, values
from notebook_slurm.config.layout import plan
from notebook_slurm.config.options import MEMORY, SBATCH, Options, asks_for_gpus, combine, flag, split_gres
from notebook_slurm.store.history import History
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
    """The options that a run takes over from a session or from its parent."""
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


def _cpus_per_node(session: History) -> int | None:
    """None for all of this machine's."""
    options = session.submission.options
    layout = plan(options, "fit")
    asked = (
        options.get("cpus_per_task", 0) * layout.tasks_per_node or options.get("cpus_per_gpu", 0) * layout.gpus_per_node
    )
    if asked or session.submission.local:
        return asked or None
    return int(session.memos.get("share", [layout.tasks_per_node])[0])


def _bytes_per_node(options: Options, cpus: int, gpus: int) -> int:
    counts = dict(zip(MEMORY, (1, cpus, gpus), strict=True))
    return sum(values.megabytes(options.get(name, 0)) * count for name, count in counts.items()) << 20


def inherited_options(session: History, kind: str, call: Options) -> Iterator[Options]:
    """What a run takes from the session where it does not say: all of it, or one node where that is the usual."""
    options = session.submission.options
    layout, inherited = plan(options, "fit"), allocation(options)
    gpus = f"{layout.gpu_type}:{layout.gpus_per_node}".lstrip(":") if layout.gpus else None
    has_own_size = asks_for_gpus(call) or call.keys() & _TASKS
    takes_tasks = kind in ("fit", "script") and options.keys() & _TASKS and not has_own_size
    inherited = combine(inherited, {"gpus_per_node": gpus}) | {"gpus_per_node": gpus}
    inherited = {name: value for name, value in inherited.items() if name not in ("ntasks", "cpus_per_gpu")}
    inherited |= {
        "ntasks_per_node": layout.tasks_per_node if takes_tasks else None,
        "cpus_per_task": _cpus_per_node(session),
    }
    if has_own_size or kind in ("function", "cell"):
        yield inherited | {"nodes": 1}
    yield inherited | {"nodes": layout.nodes}


def _too_large(session: History, kind: str, options: Options) -> str | None:
    ours = session.submission.options
    needs, has, cpus = plan(options, kind), plan(ours, "fit"), _cpus_per_node(session)
    needed_cpus = (
        options.get("cpus_per_gpu", 0) * needs.gpus_per_node or options.get("cpus_per_task", 1) * needs.tasks_per_node
    )
    for needed, there, noun in (
        (needs.nodes, has.nodes, "node"),
        (needs.gpus_per_node, has.gpus_per_node, "GPU"),
        (needed_cpus, cpus or needed_cpus, "CPU"),
    ):
        if needed > there and not (noun == "GPU" and ours["local"] and not has.gpus):  # it sees all of this machine's
            return f"it needs {counted(needed, noun)}{' on a node' * (noun != 'node')}, and the session has {there}"
    if needs.gpus and needs.gpu_type not in ("", has.gpu_type):
        return f"it needs GPUs of type {needs.gpu_type}"
    if not session.submission.local and any(options.get(name) not in (None, ours.get(name)) for name in MEMORY):
        memory = _bytes_per_node(ours, cpus or 1, has.gpus_per_node) or session.memos.get("share", [0, 0])[1]
        if not 0 < _bytes_per_node(options, needed_cpus, needs.gpus_per_node) <= memory:
            return "it needs more memory than the session is known to have"
    return None


def misfit(
    session: History, kind: str, options: Options, call: Options, python: str, withheld: list[str]
) -> str | None:
    """Why the run cannot go to the session, if it cannot."""
    ours, theirs = allocation(session.submission.options), placed(options)
    for name in sorted((allocation(theirs).keys() | (theirs.keys() & _OF_ONE_JOB)) - _COUNTED - _OF_NO_CONSEQUENCE):
        if (theirs[name] or None) != (ours.get(name) or None):
            return f"its {flag(name)} is not the session's"
    if split_gres(theirs.get("gres", ""))[1] not in (None, split_gres(ours.get("gres", ""))[1]):
        return "its --gres is not the session's"
    if "python" not in theirs and python != session.spec.python:
        return "the session has another Python"
    if changed := secrets.changed(withheld, session.memos["secrets"], salt=str(session.spec.created)):
        return f"{changed[0]} has been set since the session began, and a secret cannot be passed on through a file"
    deadline = session.attempt and session.attempt.deadline
    if call.get("time") and deadline and not 0 < values.seconds(call["time"]) <= deadline - time.time():
        return f"it asks for more time than the {until(deadline)} that the session has left"
    return _too_large(session, kind, options)
