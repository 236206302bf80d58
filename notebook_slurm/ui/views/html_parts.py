"""Builds the HTML that the panel, the list of runs and the sidebar share, and escapes what a user or job wrote."""

import functools
import time
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources

from notebook_slurm.lifecycle.events import Attempt, Checkpoint
from notebook_slurm.lifecycle.states import Outcome, State
from notebook_slurm.store.history import StoredHistory
from notebook_slurm.store.usage import Usage
from notebook_slurm.ui.views import logs
from notebook_slurm.ui.views.summary import Summary, span

_TRACEBACK_LINES = 60
_NOTES = 100


@functools.cache
def style() -> str:
    return resources.files(__package__).joinpath("style.css").read_text()


def text(words: str, kind: str = "") -> str:
    """Return the words as a block of HTML, or "" if there are none. `kind` may be "quiet" or "error"."""
    return f'<div class="nbslurm-{kind or "text"}">{escape(words)}</div>' if words else ""


def preformatted(lines: Iterable[str]) -> str:
    return f"<pre>{inner}</pre>" if (inner := logs.to_html(lines)) else ""


def table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{row(titles, 'th')}{''.join(row(cells, 'td') for cells in rows)}</table>"


def _bar(fraction: float | None, state: str = "") -> str:
    filled = f'<div style="width:{min(fraction or 0, 1):.1%}"></div>'
    return f'<div class="nbslurm-bar" data-state="{escape(state)}">{filled}</div>'


def _title(summary: Summary) -> str:
    state = escape(summary.state)
    badge = f'<span class="nbslurm-state" data-state="{state}">{state}</span>'
    return f'<span class="nbslurm-name">{escape(summary.id)}</span>{badge}'


def _remarks(summary: Summary) -> str:
    stale = summary.stale and f"This state may be stale: {summary.stale}"
    return text(summary.reason, "error" if summary.state == State.FAILED else "quiet") + text(stale or "", "error")


def _progress(summary: Summary) -> str:
    if not summary.progress or summary.fraction is None:
        return text(summary.progress)
    bar = _bar(summary.fraction, summary.state)
    return f'<div class="nbslurm-row">{bar}<span>{escape(summary.progress)}</span></div>'


def header(summary: Summary) -> str:
    """Return the top of a run's panel: its id, state, place, progress and remarks."""
    where = f'<span class="nbslurm-quiet">{escape(summary.where)}</span>'
    return f'<div class="nbslurm-row">{_title(summary)}{where}</div>{_progress(summary)}{_remarks(summary)}'


def list_row(summary: Summary) -> str:
    age = time.time() - summary.created
    about = f"{summary.where} · {span(age // 60 * 60) + ' ago' if age >= 60 else 'just now'}"
    detail = " · ".join(filter(None, (summary.progress, summary.reason)))
    quiet = summary.quiet_seconds and f"nothing logged or printed for {span(summary.quiet_seconds // 60 * 60)}"
    return (
        f'<div class="nbslurm-entry"><div class="nbslurm-row">{_title(summary)}</div>'
        f"{_bar(summary.fraction, summary.state)}"
        f"<div>{text(detail, 'error' if summary.state == 'failed' else '')}"
        f"{text(quiet or '', 'error')}{text(about, 'quiet')}</div></div>"
    )


def failure(summary: Summary) -> str:
    return preformatted(summary.traceback.splitlines()[-_TRACEBACK_LINES:])


def size(count: float) -> str:
    """Return a number of bytes in KB, MB, GB or TB, each of which is 1024 of the one before."""
    amount, units = count / 1024, ["KB", "MB", "GB", "TB"]
    while amount >= 1024 and len(units) > 1:
        amount, units = amount / 1024, units[1:]
    digits = 3 if amount < 1000 else 4  # with three, 1000 would be written as 1e+03
    return f"{amount:.{digits}g} {units[0]}"


def describe(checkpoint: Checkpoint) -> str:
    about = f"{checkpoint.cause} · attempt {checkpoint.attempt} · {size(sum(checkpoint.files.values()))}"
    return f"step {checkpoint.step:,} · {about}"


def _hours(seconds: float, unit: str) -> str:
    hours = seconds / 3600
    if hours > 100:
        decimals = 0
    elif hours >= 0.01:
        decimals = 2
    else:
        decimals = 4
    return f"{hours:,.{decimals}f} {unit}-hours"


def usage(used: Usage | None, is_running: bool) -> str:
    """Return meters of the CPUs, memory and GPUs that a run uses, or has used, and the hours that it has spent."""

    def meter(name: str, amount: float, limit: float, words: str) -> str:
        return f"<span><b>{name}</b> {_bar(amount / limit) if limit else ''} {words}</span>"

    if used is None:
        return ""
    parts = []
    of_memory = f" of {size(used.memory)}" if used.memory else ""
    if is_running:
        parts.append(meter("CPU", used.cpus_busy, used.cpus, f"{used.cpus_busy:.1f} of {used.cpus:g}"))
        parts.append(meter("Memory", used.memory_used, used.memory, size(used.memory_used) + of_memory))
    elif used.memory_peak:
        busy = used.busy_cpu_seconds / (used.cpu_seconds or 1)
        parts.append(meter("CPU", busy, 1, f"{min(busy, 1):.0%} used"))
        parts.append(meter("Memory", used.memory_peak, used.memory, f"peak {size(used.memory_peak)}{of_memory}"))
    if is_running and used.gpus and used.gpus_busy is not None:
        filled = f"{size(used.gpu_memory_used)} of {size(used.gpu_memory)}"
        words = f"{used.gpus_busy / used.gpus:.0%} of {used.gpus:g}, {filled}"
        parts.append(meter("GPU", used.gpus_busy, used.gpus, words))
    elif is_running and used.gpus:
        parts.append(meter("GPU", 0, 0, f"{used.gpus:g}, use unknown"))
    spent = [_hours(used.cpu_seconds, "CPU")]
    if used.gpu_seconds:
        spent.insert(0, _hours(used.gpu_seconds, "GPU"))
    return f'<div class="nbslurm-usage">{"".join(parts)}{meter("Spent", 0, 0, ", ".join(spent))}</div>'


def moment(when: float) -> str:
    return time.strftime("%b %-d, %H:%M:%S", time.localtime(when))


def _attempt(attempt: Attempt, is_running: bool) -> list[str]:
    lasted = ""
    how = "running" if is_running else (attempt.interrupted or "lost")
    if ended := attempt.ended:
        lasted = span(ended.time - attempt.time)
        how = {Outcome.REQUEUING: "requeued", Outcome.TERMINATED: "ended by Slurm"}.get(ended.outcome, ended.outcome)
        how = f"{how}: {ended.reason[:80]}".removesuffix(": ")
    return [
        str(attempt.number),
        attempt.job_id,
        attempt.nodes,
        moment(attempt.time),
        lasted,
        f"{attempt.resumes_step:,}",
        how,
    ]


def attempts(history: StoredHistory, is_running: bool) -> str:
    """Return a table of the run's attempts, followed by the notes of its history."""
    rows = [_attempt(each, is_running and each is history.attempt) for each in history.attempts[-_NOTES:]]
    notes = [f"{moment(when)}  {words}" for when, words in history.notes[-_NOTES:]]
    titles = ["attempt", "job", "nodes", "started", "lasted", "from step", "end"]
    if not rows:
        return preformatted(notes) or text("It has not started yet.", "quiet")
    return table(titles, rows) + preformatted(notes)
