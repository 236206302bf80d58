"""A run in a few words."""

import time
from dataclasses import dataclass

from notebook_slurm.store import states
from notebook_slurm.store.history import History
from notebook_slurm.store.lines import last_write
from notebook_slurm.store.metrics import Progress
from notebook_slurm.store.states import JobView, Status
from notebook_slurm.views import logs
from notebook_slurm.views.reasons import in_plain_words

ACTIONS = ("checkpoint", "requeue", "pause", "resume", "signal", "stacks", "stop", "cancel")
_QUIET_SECONDS = 60


@dataclass(frozen=True)
class Summary:
    id: str
    name: str
    path: str
    created: float
    state: str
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
    metrics: dict[str, float]  # the latest of each
    quiet_seconds: float | None
    refusals: dict[str, str | None]  # why each control does not apply


def span(seconds: float) -> str:
    minutes, second = divmod(max(round(seconds), 0), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    parts = [f"{amount}{unit}" for amount, unit in ((days, "d"), (hour, "h"), (minute, "m"), (second, "s"))]
    first = next((index for index, part in enumerate(parts) if part[0] != "0"), 3)
    return " ".join(part for index, part in enumerate(parts[first : first + 2]) if not index or part[0] != "0")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _where(history: History, state: str) -> str:
    submission, attempt = history.submission, history.attempt
    parts = ["local: on this machine, without Slurm" if submission.local else f"job {submission.job_id}"]
    if len(history.attempts) > 1:
        parts.append(f"attempt {len(history.attempts)}")
    if attempt and state == "running" and not submission.local:
        parts.append(attempt.nodes)
    if submission.gpus or (submission.tasks > 1 and history.spec.kind != "tune"):
        parts.append(counted(submission.gpus, "GPU") if submission.gpus else counted(submission.tasks, "task"))
    if attempt and attempt.deadline and state == "running":
        left = attempt.deadline - time.time()
        whole = span(round((attempt.deadline - attempt.time) / 60) * 60 or attempt.deadline - attempt.time)
        parts.append(f"{span(left if left < 120 else left // 60 * 60)} left of {whole}")
    return " · ".join(parts)


def _waiting(job: JobView | None) -> str:
    if job is None or job.state != "PENDING":
        return "its nodes are starting" if job and job.state == "CONFIGURING" else ""
    reason, wait = in_plain_words(job.reason), (job.start or 0) - time.time()
    if wait <= 5:
        return reason
    return f"{reason}; Slurm expects it to start in {span(wait if wait < 120 else wait // 60 * 60)}"


def _quiet_seconds(history: History, progress: Progress) -> float | None:
    """For how long a running attempt has logged and printed nothing, once that is worth saying."""
    attempt = history.attempt
    if attempt is None or time.time() - max(attempt.time, progress.time) < _QUIET_SECONDS:
        return None
    files = [history.folder.trials, history.folder.displays, *map(history.folder.log, logs.ranks(history))]
    quiet = time.time() - max(attempt.time, progress.time, last_write(*files))
    return quiet if quiet >= _QUIET_SECONDS else None


def _progress(metrics: Progress, state: str) -> tuple[float | None, str]:
    progress, step = metrics.latest, metrics.step
    epoch, epochs, steps = (progress.get(key) for key in ("epoch", "total_epochs", "total_steps"))
    fraction = step / steps if steps else (epoch - 1) / epochs if epoch and epochs else None
    parts = [f"epoch {epoch}" + (f"/{epochs}" if epochs else "")] if epoch else []
    if progress.get("unit") == "trial":
        ended = f"{step:,} of {steps:,}" if steps else f"{step:,}"
        return 1.0 if state == "completed" else fraction, f"{ended} trials ended"
    if progress:
        parts.append(f"step {step:,}" + (f"/{steps:,}" if steps else ""))
    if state == "running" and (speed := metrics.steps_per_second):
        parts.append(f"{speed:,.0f} it/s" if speed >= 10 else f"{speed:.2g} it/s")
        if steps:
            parts.append(f"done in {span((steps - step) / speed)}")
    return 1.0 if state == "completed" else fraction and min(fraction, 1.0), " · ".join(parts)


def summarise(
    history: History,
    status: Status,
    job: JobView | None,
    stale: str | None,
    metrics: Progress,
    latest: dict[str, float],
) -> Summary:
    fraction, progress = _progress(metrics, status.state)
    waiting = _waiting(job) if status.state in ("pending", "requeuing") else ""
    return Summary(
        id=history.folder.id,
        name=history.spec.name,
        path=str(history.folder.path),
        created=history.spec.created,
        state=status.state,
        reason="; ".join(filter(None, (status.reason, waiting))),
        traceback=status.traceback,
        stale=stale if status.state in states.LIVE else None,
        local=history.submission.local,
        job_id=history.submission.job_id,
        attempt=max(len(history.attempts), 1),
        step=metrics.step,
        fraction=fraction,
        where=_where(history, status.state),
        progress=progress,
        metrics=latest,
        quiet_seconds=_quiet_seconds(history, metrics) if status.state == "running" else None,
        refusals={action: states.refusal(history, status.state, action) for action in ACTIONS},
    )
