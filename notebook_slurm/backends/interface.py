"""What the rest of the package needs from the place where a job runs."""

import socket
from abc import ABC, abstractmethod
from enum import Enum, auto
from pathlib import Path

from notebook_slurm.backends import job_script
from notebook_slurm.backends.slurm_tools.commands import Queues
from notebook_slurm.config.layout import plan
from notebook_slurm.config.options import Options
from notebook_slurm.errors import UsageError
from notebook_slurm.lifecycle.ending import AfterSigterm, Ending
from notebook_slurm.lifecycle.events import Attempt, Submission
from notebook_slurm.lifecycle.history import History
from notebook_slurm.lifecycle.states import Cause, Outcome
from notebook_slurm.lifecycle.status import JobView
from notebook_slurm.store import last_words
from notebook_slurm.store.files.fresh import size_of
from notebook_slurm.store.folder import RunFolder, Spec


class CannotSeeJob(UsageError):
    """The job is on another machine or cluster, so nothing can be said of it from here."""


class Requeue(Enum):
    """What came of asking for the same job to be started again."""

    DONE = auto()
    NEEDS_NEW_JOB = auto()
    JOB_IS_ENDING = auto()  # the scheduler was first, and decides what follows


def new_submission(folder: RunFolder, spec: Spec, options: Options, number: int) -> Submission:
    """Make the job's log files, which must exist before anyone polls them, and return the event that records it."""
    layout = plan(options, spec.kind)
    logs = [folder.log(rank) for rank in range(layout.tasks)]
    if number > 1:
        folder.restore_empty_parts()
    for file in (folder.job_log(number), *logs):
        file.touch()
    return Submission(
        number=number,
        options=options,
        host=socket.gethostname(),
        nodes=layout.nodes,
        tasks=layout.tasks,
        gpus=layout.gpus,
        continues=None,
        folder=str(folder.path),
        log_starts=list(map(size_of, logs)) if number > 1 else [],
    )


class Backend(ABC):
    """The job of one submission. A method that asks Slurm raises SlurmError if Slurm refuses or does not answer."""

    is_in_slurms_queue = False  # so that looking for it takes a query, which the watcher makes for all runs at once
    sends_sigterm_on_cancel = True

    def __init__(self, folder: RunFolder, submission: Submission) -> None:
        self.folder = folder
        self.submission = submission

    @property
    def job_folder(self) -> RunFolder:
        """The folder as the job knows it. That is another path if the user has moved the folder, but not for a copy."""
        first = self.submission.folder
        if first and first != str(self.folder.path) and (folder := RunFolder(Path(first))).is_deleted:
            return folder
        return self.folder

    @property
    def log_file(self) -> Path:
        """The file with what the scheduler and the `setup` lines print."""
        return self.folder.job_log(self.submission.number)

    def read_log(self) -> str:
        return last_words.tail(self.log_file)

    # From anywhere

    def prepare(self, spec: Spec) -> None:
        """Write what the job needs. The submission has not been recorded yet, and nothing may start."""
        number = self.submission.number
        self.folder.job_script(number).write_text(job_script.text(self.folder, spec, self.submission.options, number))

    @abstractmethod
    def start(self, spec: Spec) -> str | None:
        """Queue or start the job, and return its id."""

    @abstractmethod
    def find_job(self, queues: Queues) -> JobView | None:
        """Return the job, or None if it is known to be gone. Raises CannotSeeJob if that cannot be known here."""

    def may_be_at_work(self, attempt: Attempt, queues: Queues) -> bool:
        """Return False only if the processes of an attempt that has not recorded its end are known to be gone."""
        job = self.find_job(queues)
        return not (job is None or job.has_ended or job.has_been_requeued_after(attempt))

    @abstractmethod
    def remove_job(self, queues: Queues) -> None:
        """End the job, if it has not ended."""

    def remove_earlier_jobs(self, queues: Queues) -> None:
        """Remove the jobs of the run's earlier submissions that still wait to start, if this backend has a queue."""
        return

    @abstractmethod
    def may_report_late(self, history: History, job: JobView | None) -> bool:
        """Return whether what a job that is over wrote last may not have reached this host yet."""

    # From inside the job

    @abstractmethod
    def deadline(self, attempt: Attempt) -> float | None:
        """Return when the time limit ends the attempt, or None if there is no limit."""

    @abstractmethod
    def cause_of_sigterm(self, attempt: Attempt) -> Cause | None:
        """Return why the job was sent SIGTERM, or None if nobody has said. This may take a few seconds."""

    def cause_of_warning(self, attempt: Attempt) -> Cause:
        """Return why the job was sent USR2, which some sites also use to announce preemption."""
        return Cause.TIME_LIMIT

    @abstractmethod
    def seconds_to_save(self, cause: Cause | None) -> float | None:
        """Return how long after SIGTERM the leader must kill the ranks, or None to leave that to the scheduler."""

    def signals_reach_workers(self) -> bool:
        """Return whether a signal from the scheduler reaches every process of a task, and not only its first."""
        return False

    def has_lost_first_task(self) -> bool:
        """Return True if the task of rank 0 is known to have died."""
        return False

    @abstractmethod
    def after_sigterm(self, history: History, cause: Cause) -> AfterSigterm:
        """Return whether the run goes on after SIGTERM for this cause, and who has to see to that."""

    @abstractmethod
    def requeue(self, attempt: Attempt) -> Requeue:
        """Have the same job started again once it has exited."""

    def finish(self, attempt: Attempt, ending: Ending) -> int:
        """Do what remains once the attempt's end is recorded, and return the status that the tasks exit with."""
        return int(ending.outcome is Outcome.FAILED)
