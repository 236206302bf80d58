"""The metrics' curves, drawn without pyplot so that any thread can."""

import io
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import NDArray

from notebook_slurm.store.history import History
from notebook_slurm.store.metrics import Metrics
from notebook_slurm.store.trials import Trials

_BUCKETS = 300
_COLUMNS = 3
_MOST_TRIALS = 60
_INK = "#666667"  # replaced in the SVG by the page's own text colour
_COLOURS = ("#2f7ed8", "#e8562a", "#2ca05a", "#9467bd", "#8c6d31", "#17a2b8")
_STAGE = re.compile(r"^(train(ing)?|val(id(ation)?)?|test)[_/.-]|[_/.-](train|val|test|step|epoch)$")

Points = tuple[NDArray[np.int64], NDArray[np.float64]]


@dataclass
class Curves:
    charts: dict[str, dict[str, Points]]  # by title, then by metric
    resumes: list[int]
    are_trials: bool = False  # then the first line of each chart is the best trial's


def thin(steps: NDArray[np.int64], values: NDArray[np.float64]) -> Points:
    """Keeps each stretch's lowest and highest point, so that spikes and gaps stay."""
    if len(steps) <= 2 * _BUCKETS:
        return steps.copy(), values.copy()
    width = math.ceil(len(steps) / _BUCKETS)
    rows = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    starts = np.arange(len(rows)) * width
    kept = np.unique(np.r_[starts + rows.argmin(axis=1), starts + rows.argmax(axis=1), len(steps) - 1])
    return steps[kept], values[kept]


def curves(history: History, metrics: Metrics) -> Curves:
    """A copy that can be drawn without a lock. `train_loss` and `val_loss` share a chart, and loss comes first."""
    charts: dict[str, dict[str, Points]] = {}
    for name, series in sorted(metrics.series.items(), key=lambda item: "loss" not in item[0].lower()):
        if series.steps and name != "step":
            title = _STAGE.sub("", _STAGE.sub("", name)) or name
            charts.setdefault(title, {})[name] = thin(np.array(series.steps), np.array(series.values))
    return Curves(charts, [attempt.resumes_step for attempt in history.attempts if attempt.resumes])


def trial_curves(trials: Trials) -> Curves:
    """A chart for each metric, the sweep's own first, with a line for each trial."""
    charts: dict[str, dict[str, Points]] = {trials.metric: {}} if trials.metric else {}
    in_order = {trial.id: trial for trial in [*trials.ranked(), *trials.each.values()]}
    for trial in list(in_order.values())[:_MOST_TRIALS]:
        for name, series in trial.series.items():
            charts.setdefault(name, {})[trial.id] = thin(np.array(series.steps), np.array(series.values))
    return Curves({name: lines for name, lines in charts.items() if lines}, [], are_trials=True)


def _draw_trials(axes: Axes, title: str, lines: dict[str, Points]) -> None:
    for index, (steps, values) in enumerate(lines.values()):
        look: dict[str, Any] = {"color": _COLOURS[0], "lw": 1, "alpha": 0.45}
        if index == 0:
            look = {"color": _COLOURS[1], "lw": 2, "zorder": 3}
        axes.plot(steps, values, marker="o", ms=3, markevery=[-1], **look)
    axes.set_title(title, loc="left", color=_INK, size=10, parse_math=False)


def _draw_metrics(axes: Axes, title: str, lines: dict[str, Points]) -> None:
    handles = []
    for index, (steps, values) in enumerate(lines.values()):
        marker = "o" if len(steps) <= 30 else ""
        handles += axes.plot(steps, values, color=_COLOURS[index % len(_COLOURS)], lw=1.2, marker=marker, ms=3)
    axes.set_title(next(iter(lines)) if len(lines) == 1 else title, loc="left", color=_INK, size=10, parse_math=False)
    if len(lines) > 1:
        legend = axes.legend(handles, list(lines), loc="best", frameon=False, fontsize=8, labelcolor=_INK)
        for text in legend.get_texts():
            text.set_parse_math(False)


def figure(drawn: Curves, most: int | None = None) -> Figure:
    charts = list(drawn.charts.items())[:most]
    columns = min(max(len(charts), 1), _COLUMNS)
    rows = max(math.ceil(len(charts) / columns), 1)
    width, height = (4.2 if columns == 2 else 6 if columns == 1 else 3.1) * columns, 2.3 * rows
    result = Figure(figsize=(width, height))
    FigureCanvasAgg(result)
    result.subplots_adjust(0.6 / width, 0.3 / height, 1 - 0.15 / width, 1 - 0.3 / height, wspace=0.25, hspace=0.4)
    for place, (title, lines) in enumerate(charts, 1):
        axes = result.add_subplot(rows, columns, place, facecolor="none")
        (_draw_trials if drawn.are_trials else _draw_metrics)(axes, title, lines)
        for step in drawn.resumes:
            axes.axvline(step, color="#e0a030", linestyle=":", linewidth=1)
        axes.spines[:].set_visible(False)
        axes.grid(axis="y", color=_INK, alpha=0.2)
        axes.tick_params(length=0, labelsize=8, labelcolor=_INK)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_major_locator(MaxNLocator(4))
    return result


def svg(drawn: Curves, most: int) -> str:
    output = io.StringIO()
    figure(drawn, most).savefig(output, format="svg", transparent=True)
    text = output.getvalue()
    # Its style sheet would apply to the whole page, and its comments quote the metrics' names.
    text = re.sub(r"<(style|metadata)\b.*?</\1>|<!--.*?-->", "", text[text.index("<svg") :], flags=re.DOTALL)
    return text.replace(_INK, "currentColor")
