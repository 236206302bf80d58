"""A job of the run's own on Slurm."""

import time

from notebook_slurm.backends.interface import Backend, CannotSeeJob, Requeue
from notebook_slurm.backends.slurm_tools import commands, job_logs, preemption, sbatch
from notebook_slurm.backends.slurm_tools.commands import Queues
from notebook_slurm.config import environment
from notebook_slurm.errors import SlurmError
from notebook_slurm.lifecycle.ending import AfterSigterm, Ending
from notebook_slurm.lifecycle.events import Attempt
from notebook_slurm.lifecycle.history import History
from notebook_slurm.lifecycle.states import Cause
from notebook_slurm.lifecycle.status import JobState, JobView
from notebook_slurm.store.files.lines import last_write
from notebook_slurm.store.folder import RunFolder, Spec

_LATE_SECONDS = 75  # NFS may show a file's last lines a minute late
_NOTICE_SECONDS = 1  # Slurm's signal may come a moment before its notice in the job's log
_USUAL_KILL_WAIT = 30
_SECONDS_TO_RESUBMIT = 10
_BRIEF_PATIENCE = 5


def was_written_lately(folder: RunFolder, backend: Backend, job: JobView | None) -> bool:
    """Return whether the job wrote or ended so lately that its last lines may not show on this host yet.

    `requests.jsonl` does not count, since a user may add to it long after the run has ended.
    """
    files = (folder.events, folder.metrics, folder.usage, folder.log(0), backend.log_file)
    return time.time() - max(last_write(*files), (job and job.end) or 0) < _LATE_SECONDS


class SlurmBackend(Backend):
    is_in_slurms_queue = True

    def start(self, spec: Spec) -> str:
        options, script = self.submission.options, self.folder.job_script(self.submission.number)
        return sbatch.submit(script, spec.cwd, environment.for_job(spec, options), script, options)

    def find_job(self, queues: Queues) -> JobView | None:
        submission = self.submission
        # It is looked up by its script, so that a stranger with a reused id is left alone.
        job = queues.of(submission.cluster).get(self.job_folder.job_script(submission.number))
        its_cluster = submission.submitted_on_cluster
        if job is None and its_cluster and not submission.cluster and its_cluster != commands.own_cluster():
            raise CannotSeeJob(f"its job is on the cluster {its_cluster}, which this machine does not belong to")
        return job

    def remove_job(self, queues: Queues) -> None:
        if (job := self.find_job(queues)) and not job.has_ended:
            commands.command("scancel", job.id, cluster=self.submission.cluster)

    def remove_earlier_jobs(self, queues: Queues) -> None:
        """During an outage a job may be cancelled without being removed, or be queued though sbatch failed."""
        cluster = self.submission.cluster
        for number in range(1, self.submission.number):
            job = queues.of(cluster).get(self.folder.job_script(number))
            if job and job.state is JobState.PENDING:
                commands.command("scancel", job.id, cluster=cluster)

    def may_report_late(self, history: History, job: JobView | None) -> bool:
        return was_written_lately(self.folder, self, job)

    def deadline(self, attempt: Attempt) -> float | None:
        return commands.own_job(attempt.job_id).end

    def cause_of_sigterm(self, attempt: Attempt) -> Cause | None:
        give_up_at = time.monotonic() + _NOTICE_SECONDS
        while job_logs.cause_of_end(self.read_log()) is None and time.monotonic() < give_up_at:
            time.sleep(0.05)
        return preemption.cause_of_sigterm(attempt.job_id, self.read_log())

    def cause_of_warning(self, attempt: Attempt) -> Cause:
        return Cause.PREEMPTED if preemption.is_in_grace_time(attempt.job_id) else Cause.TIME_LIMIT

    def seconds_to_save(self, cause: Cause | None) -> float | None:
        """At the time limit only the leader can give the run another job, so it must not be killed with the ranks."""
        if cause is not Cause.TIME_LIMIT:
            return None
        try:
            kill_wait = int(commands.setting("KillWait", _BRIEF_PATIENCE) or _USUAL_KILL_WAIT)
        except SlurmError:
            kill_wait = _USUAL_KILL_WAIT
        return max(kill_wait - _SECONDS_TO_RESUBMIT, kill_wait / 3)

    def signals_reach_workers(self) -> bool:
        return commands.setting("ProctrackType", _BRIEF_PATIENCE) not in ("proctrack/cgroup", "proctrack/pgid")

    def has_lost_first_task(self) -> bool:
        return job_logs.lost_first_task(self.read_log())

    def after_sigterm(self, history: History, cause: Cause) -> AfterSigterm:
        job_id = history.attempts[-1].job_id
        if history.traits.hosts_runs:
            return AfterSigterm.SCHEDULER_DECIDES
        if cause is Cause.TIME_LIMIT:
            return AfterSigterm.NEW_JOB
        if cause is Cause.PREEMPTED and preemption.is_in_grace_time(job_id):
            # Slurm may take an exit within the grace time for completion, so do now what it would do after it.
            return AfterSigterm.REQUEUE if preemption.will_be_requeued(job_id) else AfterSigterm.NOTHING
        return AfterSigterm.SCHEDULER_DECIDES

    def requeue(self, attempt: Attempt) -> Requeue:
        job = commands.own_job(attempt.job_id)
        if job.restarts > attempt.restart:  # an earlier try got through, though its answer did not
            return Requeue.DONE
        # scontrol would also revive a job that has just been cancelled.
        if job.state is JobState.RUNNING:
            commands.command("scontrol", "requeue", attempt.job_id)
            return Requeue.DONE
        is_out_of_time = job.state is JobState.TIMEOUT or self.cause_of_sigterm(attempt) is Cause.TIME_LIMIT
        return Requeue.NEEDS_NEW_JOB if is_out_of_time else Requeue.JOB_IS_ENDING

    def finish(self, attempt: Attempt, ending: Ending) -> int:
        is_last_start = ending.outcome.final_state is not None or ending.needs_new_job
        if is_last_start and (attempt.restart or ending.cause is Cause.PREEMPTED):
            preemption.forbid_requeue(attempt.job_id)
        return super().finish(attempt, ending)
