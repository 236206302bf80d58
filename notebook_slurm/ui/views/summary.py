"""A run in a few words."""

import time
from dataclasses import dataclass
from pathlib import Path

from notebook_slurm.backends import followers
from notebook_slurm.store import states
from notebook_slurm.store.history import History
from notebook_slurm.store.lines import is_empty, last_write
from notebook_slurm.store.metrics import Progress
from notebook_slurm.store.states import JobView, Status
from notebook_slurm.ui.views import logs
from notebook_slurm.ui.views.pending_reasons import in_plain_words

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
    kind: str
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
    return f"{count} {noun}{'s' * (count != 1)}"


def _where(history: History, state: str) -> str:
    submission, attempt = history.submission, history.attempt
    parts = ["local: on this machine, without Slurm" if submission.local else f"job {submission.job_id}"]
    if submission.session:
        parts.insert(0, f"in {Path(submission.session).name}")
    if len(history.attempts) > 1:
        parts.append(f"attempt {len(history.attempts)}")
    if attempt and state == "running" and not submission.local:
        parts.append(attempt.nodes)
    if submission.gpus or (submission.tasks > 1 and history.spec.kind != "tune"):
        parts.append(counted(submission.gpus, "GPU") if submission.gpus else counted(submission.tasks, "task"))
    if attempt and attempt.deadline and state == "running":
        whole = span(round((attempt.deadline - attempt.time) / 60) * 60 or attempt.deadline - attempt.time)
        parts.append(f"{until(attempt.deadline)} left" + f" of {whole}" * (not submission.session))
    return " · ".join(parts)


def _activity(history: History) -> str:
    """Of a session that is running."""
    activity, attempt = history.memos.get("activity"), history.attempts[-1]
    if "closed" in history.memos:
        return f"ending: {history.memos['closed']}"
    parts = ["importing the libraries"]
    if activity and activity["attempt"] == attempt.number:
        parts = [f"running {activity['running']}" if activity["running"] else "idle"]
        parts += [f"{activity['waiting']} waiting"] * bool(activity["waiting"])
        parts += [f"frees its nodes if unused for {until(activity['frees_at'])} more"] if activity["frees_at"] else []
    return ", ".join([*parts, f"{until(attempt.deadline)} left"] if attempt.deadline else parts)


def _waiting(history: History, job: JobView | None) -> str:
    if awaited := followers.awaited(history):
        run, state = awaited
        way_on = {"gone": ", so it will not start"}.get(
            state, "; resume that, or cancel this" * (state in states.FINAL)
        )
        return f"waiting for {run}, which {'has' if state == 'failed' else 'is'} {state}{way_on}"
    if history.submission.session:
        has_begun = not is_empty(history.submission.job_of(history.folder)[0].events)
        if has_begun or job is None or job.state != "PENDING":
            return "waiting its turn in the session" if has_begun else "waiting for its session to start"
    if job is None or job.state != "PENDING":
        return "its nodes are starting" if job and job.state == "CONFIGURING" else ""
    reason, wait = in_plain_words(job.reason), (job.start or 0) - time.time()
    if wait <= 5:
        return reason
    return f"{reason}; Slurm expects it to start in {until(job.start or 0)}"


def _quiet_seconds(history: History, progress: Progress) -> float | None:
    """For how long a running attempt has logged and printed nothing, once that is worth saying."""
    attempt = history.attempt
    if (
        attempt is None
        or history.spec.kind == "session"
        or time.time() - max(attempt.time, progress.time) < _QUIET_SECONDS
    ):
        return None
    files = [history.folder.trials, history.folder.displays, *map(history.folder.log, logs.ranks(history))]
    quiet = time.time() - max(attempt.time, progress.time, last_write(*files))
    return quiet if quiet >= _QUIET_SECONDS else None


def _progress(metrics: Progress, state: str, since: float) -> tuple[float | None, str]:
    progress, step = metrics.latest, metrics.step
    epoch, epochs, steps = (progress.get(key) for key in ("epoch", "total_epochs", "total_steps"))
    fraction = step / steps if steps else (epoch - 1) / epochs if epoch and epochs else None
    parts = [f"epoch {epoch}" + (f"/{epochs}" if epochs else "")] if epoch else []
    if progress.get("unit") == "trial":
        ended = f"{step:,} of {steps:,}" if steps else f"{step:,}"
        return 1.0 if state == "completed" else fraction, f"{ended} trials ended"
    if progress:
        parts.append(f"step {step:,}" + (f"/{steps:,}" if steps else ""))
    if state == "running" and (speed := metrics.steps_per_second(since)):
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
) -> Summary:
    fraction, progress = _progress(metrics, status.state, history.attempt.time if history.attempt else 0)
    waiting = _waiting(history, job) if status.state in ("pending", "requeuing") else ""
    if history.spec.kind == "session":
        fraction, waiting = None, _activity(history) if status.state == "running" else waiting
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
        quiet_seconds=_quiet_seconds(history, metrics) if status.state == "running" else None,
        kind=history.spec.kind,
        refusals={action: states.refusal(history, status.state, action) for action in ACTIONS},
    )
