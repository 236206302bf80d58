"""A job on this machine. runtime/local_job.py is its first process, which stands in for Slurm."""

import os
import signal
import socket
import time
from contextlib import suppress

from notebook_slurm.backends import processes
from notebook_slurm.backends.interface import Backend, CannotSeeJob, Requeue
from notebook_slurm.backends.slurm_tools.commands import Queues
from notebook_slurm.config import environment, values
from notebook_slurm.lifecycle.ending import AfterSigterm, Ending
from notebook_slurm.lifecycle.events import Attempt
from notebook_slurm.lifecycle.history import History
from notebook_slurm.lifecycle.states import Cause, Outcome
from notebook_slurm.lifecycle.status import JobState, JobView
from notebook_slurm.store.folder import Spec

REQUEUE_STATUS = 144  # submitit's local controller restarts its tasks on this
_GRACE_SECONDS = 30  # Slurm's usual time from SIGTERM to SIGKILL


class LocalBackend(Backend):
    def start(self, spec: Spec) -> str:
        variables = environment.for_job(spec, self.submission.options)
        return processes.start(self.folder.job_script(self.submission.number), self.log_file, spec.cwd, variables)

    def find_job(self, queues: Queues) -> JobView | None:
        pid = self.submission.job_id
        if self.submission.host != socket.gethostname():
            raise CannotSeeJob(f"it runs on {self.submission.host}")
        return JobView(pid, JobState.RUNNING) if pid and processes.is_alive(pid, self.job_folder) else None

    def remove_job(self, queues: Queues) -> None:
        if job := self.find_job(queues):
            with suppress(ProcessLookupError):  # it has ended meanwhile
                os.kill(int(job.id), signal.SIGTERM)

    def may_report_late(self, history: History, job: JobView | None) -> bool:
        return False

    def deadline(self, attempt: Attempt) -> float | None:
        limit = values.seconds(self.submission.options.get("time", 0))
        return attempt.time + limit if limit else None

    def cause_of_sigterm(self, attempt: Attempt) -> Cause | None:
        deadline = self.deadline(attempt)
        return Cause.TIME_LIMIT if deadline and time.time() > deadline - 1 else None

    def seconds_to_save(self, cause: Cause | None) -> float:
        return _GRACE_SECONDS

    def has_lost_first_task(self) -> bool:
        import psutil

        for task in psutil.Process(int(os.environ["SUBMITIT_LOCAL_JOB_ID"])).children():
            try:
                if task.environ().get("SUBMITIT_LOCAL_GLOBALID", "0") == "0":  # it has none during exec
                    return False
            except psutil.NoSuchProcess:
                continue
        return True

    def after_sigterm(self, history: History, cause: Cause) -> AfterSigterm:
        return AfterSigterm.NEW_JOB if cause is Cause.TIME_LIMIT else AfterSigterm.NOTHING

    def requeue(self, attempt: Attempt) -> Requeue:
        """The tasks' exit status does it, unless the time is up and they are being killed."""
        return Requeue.NEEDS_NEW_JOB if self.cause_of_sigterm(attempt) else Requeue.DONE

    def finish(self, attempt: Attempt, ending: Ending) -> int:
        if ending.outcome is Outcome.REQUEUING and not ending.needs_new_job:
            return REQUEUE_STATUS
        return super().finish(attempt, ending)
