"""Which lines go into which chart, for one run, for a sweep's trials, and for several runs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from notebook_slurm.store.history import StoredHistory
from notebook_slurm.store.metrics.outlines import Outlines
from notebook_slurm.store.metrics.thinning import Outline
from notebook_slurm.store.trials import Trials

COLOURS = ("#2f7ed8", "#e8562a", "#2ca05a", "#9467bd", "#b8860b", "#17a2b8", "#d6569c", "#7f7f7f")
_MOST_TRIALS = 60
_STAGE = re.compile(r"^(train(ing)?|val(id(ation)?)?|eval|test)[_/.-]|[_/.-](train|val|test|step|epoch)$")
_HELD_OUT = re.compile(r"^(val(id(ation)?)?|eval|test)[_/.-]|[_/.-](val|test)$")


@dataclass(frozen=True)
class Line:
    """One curve in a chart."""

    label: str  # a line with an empty label is left out of the legend
    points: Outline
    colour: str
    is_dashed: bool = False
    is_faint: bool = False  # it is background, such as a trial that is not the best
    is_behind: bool = False  # it is drawn paler than the validation curve that has the same colour


@dataclass(frozen=True)
class Chart:
    """Lines that share their axes, and the steps at which events are marked."""

    title: str
    lines: list[Line]
    checkpoints: list[int] = field(default_factory=list)
    requeues: list[int] = field(default_factory=list)
    forks: list[int] = field(default_factory=list)


def of_run(history: StoredHistory, outlines: Outlines) -> list[Chart]:
    """Return a run's charts, losses first. Metrics such as `train_loss` and `val_loss` share a chart.

    The points are copied, so the charts can be drawn while the outlines take in more.
    """
    grouped: dict[str, list[Line]] = {}
    in_order = sorted(outlines.series, key=lambda name: ("loss" not in name.lower(), bool(_HELD_OUT.search(name))))
    for name in in_order:
        if (outline := outlines.series[name]) and name != "step":
            lines = grouped.setdefault(_STAGE.sub("", _STAGE.sub("", name)) or name, [])
            lines.append(Line(name, Outline(outline.columns), COLOURS[len(lines) % len(COLOURS)]))
    checkpoints = [each.step for each in history.checkpoints.values() if each.resumable]
    requeues = [attempt.resumes_step for attempt in history.attempts if attempt.resumes]
    return [Chart(title, lines, checkpoints, requeues) for title, lines in grouped.items()]


def of_trials(trials: Trials) -> list[Chart]:
    """Return a chart for each metric, the sweep's own first, with a line for each trial."""
    grouped: dict[str, list[Line]] = {trials.metric: []} if trials.metric else {}
    ranked = trials.ranked()
    best_first = {trial.id: trial for trial in [*ranked, *trials.each.values()]}
    for trial in list(best_first.values())[:_MOST_TRIALS]:
        for name, series in trial.series.items():
            points = Outline.of(series).thinned()
            if ranked and trial is ranked[0]:
                line = Line(f"best: {trial.id}", points, COLOURS[1])
            else:
                line = Line("", points, COLOURS[0], is_faint=True)
            grouped.setdefault(name, []).append(line)
    return [Chart(title, lines) for title, lines in grouped.items() if lines]


def branched(own: list[Chart], parent_id: str, parents: list[Chart], step: int) -> list[Chart]:
    """Return a fork's charts, with its parent's curves in grey behind them."""
    charts = {chart.title: chart for chart in own}
    for parent in parents:
        chart = charts.get(parent.title, Chart(parent.title, []))
        behind = [replace(line, label="", colour=COLOURS[-1], is_faint=True) for line in parent.lines]
        behind[-1] = replace(behind[-1], label=f"parent {parent_id}")
        charts[parent.title] = replace(chart, lines=[*chart.lines, *behind], forks=[step])
    return list(charts.values())


def overlaid(charts_by_run: Mapping[str, list[Chart]]) -> list[Chart]:
    """Return charts that compare runs, with a colour for each run.

    Where a chart also has training curves, the validation curves are dashed.
    """
    grouped: dict[str, list[Line]] = {}
    for place, (run, charts) in enumerate(charts_by_run.items()):
        for chart in charts:
            shown = [line for line in chart.lines if not line.is_faint]
            grouped.setdefault(chart.title, []).extend(
                replace(
                    line,
                    label=f"{run} {line.label}".strip(),
                    colour=COLOURS[place % len(COLOURS)],
                    is_behind=any(_HELD_OUT.search(each.label) for each in shown) and not _HELD_OUT.search(line.label),
                    is_dashed=len(shown) > 1 and bool(_HELD_OUT.search(line.label)),
                )
                for line in shown
            )
    return [Chart(title, lines) for title, lines in grouped.items()]
