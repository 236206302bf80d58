"""The kinds of work, and what sets one apart from another. Rules ask for a trait and not for the kind."""

from dataclasses import dataclass
from enum import StrEnum


class Kind(StrEnum):
    FIT = "fit"
    SWEEP = "tune"
    FUNCTION = "function"
    SCRIPT = "script"
    CELL = "cell"
    SESSION = "session"


@dataclass(frozen=True)
class Traits:
    module: str  # its `run(link)` does the work in the job, and its `check(...)` tries it before it is queued

    # Saving and results
    always_saves: bool = False  # other work can save only if it loops over job.steps, fits, or has a save_signal
    must_leave_result: bool = False  # it has not completed until its result is saved
    result_is_model: bool = False  # its result is its last checkpoint, loaded into the notebook's model
    assigns_variables: bool = False  # its result includes variables for the notebook
    counts_steps: bool = True  # a sweep counts finished trials instead
    can_go_on_after_last_save: bool = True  # so that a Pause whose save fails can be called off

    # Processes
    hosts_runs: bool = False  # it does no work of its own; other runs start inside it
    tasks_are_ranks: bool = True  # a sweep's tasks only start Ray on their nodes
    may_exit_by_itself: bool = False  # exiting with status 0 counts as returning
    seconds_to_exit: float | None = 10  # once all ranks are done, before they are killed; None waits for them
    poll_seconds: float = 0.1  # how often its leader looks for requests

    # Resources
    has_task_per_gpu: bool = False  # unless the options give the number of tasks
    needs_gpu_per_task: bool = False  # its tasks cannot share a GPU
    chooses_its_gpus: bool = False  # so each task must see all of its node's
    prefers_one_node: bool = False  # in a session of several nodes


TRAITS = {
    Kind.FIT: Traits(
        "notebook_slurm.workloads.fit",
        always_saves=True,
        must_leave_result=True,
        result_is_model=True,
        has_task_per_gpu=True,
        needs_gpu_per_task=True,
        chooses_its_gpus=True,
    ),
    Kind.SWEEP: Traits(
        "notebook_slurm.workloads.sweep",
        always_saves=True,
        counts_steps=False,
        can_go_on_after_last_save=False,
        tasks_are_ranks=False,
        seconds_to_exit=0,  # it has written all that it has, and Ray is slow and loud to shut down
        chooses_its_gpus=True,
    ),
    Kind.FUNCTION: Traits("notebook_slurm.workloads.function", must_leave_result=True, prefers_one_node=True),
    Kind.SCRIPT: Traits(
        "notebook_slurm.workloads.script", may_exit_by_itself=True, seconds_to_exit=None, has_task_per_gpu=True
    ),
    Kind.CELL: Traits(
        "notebook_slurm.workloads.cell", must_leave_result=True, assigns_variables=True, prefers_one_node=True
    ),
    Kind.SESSION: Traits(
        "notebook_slurm.workloads.session.serving",
        hosts_runs=True,
        poll_seconds=0.5,  # an idle session should cost next to nothing
        chooses_its_gpus=True,
    ),
}
