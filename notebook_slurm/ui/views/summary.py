"""A run in a few words."""

import time
from dataclasses import dataclass
from pathlib import Path

from notebook_slurm.backends.awaited import Awaited
from notebook_slurm.lifecycle.controls import refusal
from notebook_slurm.lifecycle.kinds import Kind
from notebook_slurm.lifecycle.states import FINAL, LIVE, WAITING, Action, Cause, State
from notebook_slurm.lifecycle.status import JobState, JobView, Status
from notebook_slurm.store.files.lines import is_empty, last_write
from notebook_slurm.store.folder import RunFolder
from notebook_slurm.store.history import StoredHistory
from notebook_slurm.store.metrics import Progress, ProgressReport
from notebook_slurm.ui.views import logs
from notebook_slurm.ui.views.pending_reasons import in_plain_words

_SHOWN_ACTIONS = [action for action in Action if action not in (Action.STOP_TRIAL, Action.UNKNOWN)]
_QUIET_SECONDS = 60
_FULL_DISK = "the disk that holds its folder is full, so the job cannot report. It waits five minutes for space"


@dataclass(frozen=True)
class Summary:
    id: str
    name: str
    path: str
    created: float
    state: State
    cause: Cause
    reason: str
    traceback: str
    stale: str | None
    local: bool
    job_id: str | None
    attempt: int
    step: int
    fraction: float | None
    where: str
    progress: str
    kind: Kind
    can_save: bool
    quiet_seconds: float | None
    refusals: dict[str, str | None]  # why each control does not apply


def span(seconds: float) -> str:
    minutes, second = divmod(max(round(seconds), 0), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    parts = [f"{amount}{unit}" for amount, unit in ((days, "d"), (hour, "h"), (minute, "m"), (second, "s"))]
    first = next((index for index, part in enumerate(parts) if part[0] != "0"), 3)
    return " ".join(part for index, part in enumerate(parts[first : first + 2]) if not index or part[0] != "0")


def until(moment: float) -> str:
    left = moment - time.time()
    return span(left if left < 120 else left // 60 * 60)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _where(history: StoredHistory, state: State) -> str:
    submission, attempt = history.submission, history.attempt
    parts = ["local: on this machine, without Slurm" if submission.local else f"job {submission.job_id}"]
    if submission.session:
        parts.insert(0, f"in {Path(submission.session).name}")
    if len(history.attempts) > 1:
        parts.append(f"attempt {len(history.attempts)}")
    if attempt and state is State.RUNNING and not submission.local:
        parts.append(attempt.nodes)
    if submission.gpus or (submission.tasks > 1 and history.traits.tasks_are_ranks):
        parts.append(counted(submission.gpus, "GPU") if submission.gpus else counted(submission.tasks, "task"))
    if attempt and attempt.deadline and state is State.RUNNING:
        whole = span(round((attempt.deadline - attempt.time) / 60) * 60 or attempt.deadline - attempt.time)
        left = f"{until(attempt.deadline)} left"
        parts.append(left if submission.session else f"{left} of {whole}")
    return " · ".join(parts)


def _activity(history: StoredHistory) -> str:
    """Return what a running session is doing."""
    activity, attempt = history.session.activity, history.attempts[-1]
    if history.session.closed_because:
        return f"ending: {history.session.closed_because}"
    parts = ["importing the libraries"]
    if activity and activity.attempt == attempt.number:
        parts = [f"running {activity.running}" if activity.running else "idle"]
        if activity.waiting:
            parts.append(f"{activity.waiting} waiting")
        if activity.frees_at:
            parts.append(f"frees its nodes if unused for {until(activity.frees_at)} more")
    if attempt.deadline:
        parts.append(f"{until(attempt.deadline)} left")
    return ", ".join(parts)


def _waiting_for_run(blocker: Awaited) -> str:
    if blocker.state is None:
        return f"waiting for {blocker.id}, which is gone, so it will not start"
    text = f"waiting for {blocker.id}, which {'has' if blocker.state is State.FAILED else 'is'} {blocker.state}"
    return f"{text}; resume that, or cancel this" if blocker.state in FINAL else text


def _waiting(history: StoredHistory, job: JobView | None, blocker: Awaited | None) -> str:
    if blocker:
        return _waiting_for_run(blocker)
    if session := history.submission.session:
        if not is_empty(RunFolder(Path(session)).events):
            return "waiting its turn in the session"
        if job is None or job.state is not JobState.PENDING:
            return "waiting for its session to start"
    if job is None or job.state is not JobState.PENDING:
        return "its nodes are starting" if job and job.state is JobState.CONFIGURING else ""
    reason, wait = in_plain_words(job.reason), (job.start or 0) - time.time()
    if wait <= 5:
        return reason
    return f"{reason}; Slurm expects it to start in {until(job.start or 0)}"


def _quiet_seconds(history: StoredHistory, progress: Progress) -> float | None:
    """Return for how long a running attempt has logged and printed nothing, once that is worth saying."""
    attempt = history.attempt
    if attempt is None or history.traits.hosts_runs or time.time() - max(attempt.time, progress.time) < _QUIET_SECONDS:
        return None
    files = [history.folder.trials, history.folder.displays, *map(history.folder.log, logs.ranks(history))]
    try:
        quiet = time.time() - max(attempt.time, progress.time, last_write(*files))
    except OSError:  # then it is not known to be quiet
        return None
    return quiet if quiet >= _QUIET_SECONDS else None


def _out_of(count: int, total: float | None, separator: str = "/") -> str:
    return f"{count:,}{separator}{total:,}" if total else f"{count:,}"


def _fraction_done(report: ProgressReport | None, state: State) -> float | None:
    if state is State.COMPLETED:
        return 1.0
    if report and report.total_steps:
        return min(report.step / report.total_steps, 1.0)
    if report and report.epoch and report.total_epochs:
        return min((report.epoch - 1) / report.total_epochs, 1.0)
    return None


def _describe_progress(progress: Progress, state: State, since: float) -> str:
    if (report := progress.report) is None:
        return ""
    if report.unit == "trial":
        return f"{_out_of(report.step, report.total_steps, ' of ')} trials ended"
    parts = [f"epoch {_out_of(report.epoch, report.total_epochs)}"] if report.epoch else []
    parts.append(f"step {_out_of(report.step, report.total_steps)}")
    if state is State.RUNNING and (speed := progress.steps_per_second(since)):
        parts.append(f"{speed:,.0f} it/s" if speed >= 10 else f"{speed:.2g} it/s")
        if report.total_steps:
            parts.append(f"done in {span((report.total_steps - report.step) / speed)}")
    return " · ".join(parts)


def _why_stale(history: StoredHistory, progress: Progress, known: str | None) -> str | None:
    is_silent = time.time() - progress.time > 2
    return known or (_FULL_DISK if is_silent and history.folder.is_on_full_disk else None)


def summarise(
    history: StoredHistory,
    status: Status,
    job: JobView | None,
    stale: str | None,
    metrics: Progress,
    blocker: Awaited | None,
) -> Summary:
    fraction = _fraction_done(metrics.report, status.state)
    progress = _describe_progress(metrics, status.state, history.attempt.time if history.attempt else 0)
    waiting = _waiting(history, job, blocker) if status.state in WAITING else ""
    if history.traits.hosts_runs:
        fraction, waiting = None, _activity(history) if status.state is State.RUNNING else waiting
    return Summary(
        id=history.folder.id,
        name=history.spec.name,
        path=str(history.folder.path),
        created=history.spec.created,
        state=status.state,
        cause=status.cause,
        reason="; ".join(filter(None, (status.reason, waiting))),
        traceback=status.traceback,
        stale=_why_stale(history, metrics, stale) if status.state in LIVE else None,
        local=history.submission.local,
        job_id=history.submission.job_id,
        attempt=max(len(history.attempts), 1),
        step=metrics.step,
        fraction=fraction,
        where=_where(history, status.state),
        progress=progress,
        quiet_seconds=_quiet_seconds(history, metrics) if status.state is State.RUNNING else None,
        kind=history.spec.kind,
        can_save=history.can_save,
        refusals={action.value: refusal(history, status, action) for action in _SHOWN_ACTIONS},
    )
