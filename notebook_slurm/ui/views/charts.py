"""Charts, drawn without pyplot so that any thread can."""

import functools
import io
import math
import re
import threading
from dataclasses import dataclass
from html import escape

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullLocator
from numpy.typing import NDArray

from notebook_slurm.ui.views.curves import Chart, Line

_COLUMNS = 3
_FEW_POINTS = 30
_LEGEND_ENTRIES = 12
_LARGEST = 1e150  # beyond it matplotlib's arithmetic on the limits overflows
_INK = "#666667"  # replaced in the SVG by the page's own text colour
_REQUEUE, _FORK, _CHECKPOINT, _NAN = "#e0a030", "#9467bd", "#2ca05a", "#e53935"
_drawing = threading.Lock()
Array = NDArray[np.float64]


@dataclass(frozen=True)
class Look:
    """How the user has chosen to see the charts."""

    smoothing: float = 0
    log_scale: bool = False


def smoothed(means: Array, counts: Array, smoothing: float) -> Array:
    """Return a moving average with no bias towards zero.

    Each mean stands for its count of values. A long curve is smoothed as if it had a thousand points.
    """
    decays = smoothing ** (counts / max(counts.sum() / 1000, 1))
    total = weight = 0.0
    result = []
    for mean, decay in zip(means.tolist(), decays.tolist(), strict=True):
        if math.isfinite(mean):
            total, weight = total * decay + mean * (1 - decay), weight * decay + (1 - decay)
        result.append(total / weight if weight and math.isfinite(mean) else math.nan)
    return np.array(result)


def _draw_line(axes: Axes, line: Line, look: Look) -> Line2D:
    steps, values, means, counts = np.array(line.points.thinned().columns, dtype=float)
    is_finite, is_short = np.isfinite(values), len(steps) <= _FEW_POINTS
    values = np.where(is_finite, values.clip(-_LARGEST, _LARGEST), np.nan)
    if not is_finite.all():
        _mark(axes, steps[~is_finite], 0.97, "x", _NAN)
    if look.log_scale and (values > 0).any():  # what a log scale cannot show would break the line
        steps, values, means, counts, is_finite = (
            each[~(values <= 0)] for each in (steps, values, means, counts, is_finite)
        )
    plot = functools.partial(axes.plot, steps, color=line.colour, scalex=False, scaley=False)
    if look.smoothing and not is_short:
        plot(values, lw=0.8, alpha=0.2)
        values = smoothed(np.where(is_finite, means.clip(-_LARGEST, _LARGEST), np.nan), counts, look.smoothing)
    return plot(
        values,
        lw=1 if line.is_faint or (len(steps) > 300 and not look.smoothing) else 1.5,
        ls="--" if line.is_dashed else "-",
        alpha=0.4 if line.is_faint or line.is_behind else 1,
        zorder=2 if line.is_faint else 3,
        marker="o" if is_short else "",
        markevery=[-1] if line.is_faint else None,
        ms=3,
    )[0]


def _mark(axes: Axes, steps: Array, height: float, marker: str, colour: str) -> None:
    place = axes.get_xaxis_transform()
    axes.add_line(Line2D(steps, [height] * len(steps), ls="", marker=marker, ms=5, color=colour, transform=place))


def _draw(axes: Axes, chart: Chart, look: Look) -> list[Line2D]:
    handles = [_draw_line(axes, line, look) for line in chart.lines]
    for step, colour in [*((step, _REQUEUE) for step in chart.requeues), *((step, _FORK) for step in chart.forks)]:
        axes.add_line(Line2D([step] * 2, [0, 1], color=colour, ls=":", lw=1.2, transform=axes.get_xaxis_transform()))
    _mark(axes, np.array(chart.checkpoints, dtype=float), 0.02, "^", _CHECKPOINT)
    values = np.concatenate(
        [np.asarray(each.get_ydata()) for each in axes.lines if each.get_transform() is axes.transData]
    )
    is_log = look.log_scale and bool((values > 0).any())
    _set_limits(axes, chart, values[values > 0] if is_log else values[np.isfinite(values)], is_log)
    return handles


def _set_limits(axes: Axes, chart: Chart, values: Array, is_log: bool) -> None:
    ends = [line.points[end].step for line in chart.lines if line.points for end in (0, -1)] or [0]
    margin = (max(ends) - min(ends)) * 0.03 or 1
    axes.set_xlim(min(ends) - margin, max(ends) + margin)
    scaled = np.log10(values) if is_log else values
    low, high = (scaled.min(), scaled.max()) if len(scaled) else (0, 1)
    is_flat = high == low
    margin = (abs(high) * 0.1 or 1) if is_flat else max((high - low) * 0.07, abs(high) * 1e-6)
    axes.set_ylim(1, 2)  # valid on both scales, while the scale changes
    if axes.get_yscale() != (scale := "log" if is_log else "linear"):
        axes.set_yscale(scale, **({"nonpositive": "mask"} if is_log else {}))
    axes.set_ylim(*(10 ** max(each, -300) if is_log else each for each in (low - margin, high + margin)))
    by_decades = LogLocator(subs=(1,) if high - low > 2 else (1, 2, 5), numticks=5)
    axes.yaxis.set_major_locator(by_decades if is_log and high - low > 0.8 else MaxNLocator(4))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.5g}".replace("e-0", "e-")))


def _style(axes: Axes) -> Axes:
    axes.patch.set_visible(False)
    axes.spines[:].set_visible(False)
    axes.grid(False)
    axes.grid(axis="y", color=_INK, alpha=0.18, lw=0.7)
    axes.tick_params(bottom=False, left=False, length=0, labelsize=8, labelcolor=_INK)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    # With their places given, a drawing need not measure every tick label for titles that are not there.
    axes.xaxis.set_label_coords(0, 0)
    axes.yaxis.set_label_coords(0, 0)
    axes.set_title("", y=1)
    return axes


def figure(charts: list[Chart]) -> Figure:
    """Return a matplotlib figure with the charts in a grid."""
    columns = min(max(len(charts), 1), _COLUMNS)
    rows = max(math.ceil(len(charts) / columns), 1)
    result = Figure(figsize=(max(3.6 * columns, 6), 2.5 * rows), layout="constrained")
    FigureCanvasAgg(result)
    for place, chart in enumerate(charts, 1):
        axes = _style(result.add_subplot(rows, columns, place))
        handles = dict(zip((line.label for line in chart.lines), _draw(axes, chart, Look()), strict=True))
        handles.pop("", None)
        axes.set_title(chart.title, loc="left", color=_INK, size=10, parse_math=False)
        legend = axes.legend(list(handles.values()), list(handles), frameon=False, fontsize=8, labelcolor=_INK)
        for text in legend.get_texts():
            text.set_parse_math(False)
    return result


@functools.cache
def _reusable_axes(width: float) -> Axes:
    """Return the same axes each time, because making them takes longer than drawing on them."""
    page = Figure(figsize=(width, 2))
    FigureCanvasSVG(page)
    page.patch.set_visible(False)
    return _style(page.add_axes((0.55 / width, 0.11, 1 - 0.7 / width, 0.86)))


def _svg(chart: Chart, look: Look, width: float) -> str:
    output = io.StringIO()
    with _drawing:
        axes = _reusable_axes(width)
        try:
            _draw(axes, chart, look)
            axes.figure.canvas.print_svg(output)  # type: ignore[attr-defined]
        finally:
            for line in list(axes.lines):
                line.remove()
    text = output.getvalue()
    # Its style sheet would apply to the whole page, and a tenth of a point is fine enough.
    text = re.sub(r"<(style|metadata)\b.*?</\1>|<!--.*?-->", "", text[text.index("<svg") :], flags=re.DOTALL)
    return re.sub(r"([ML] [-\d]+\.\d)\d*( [-\d]+\.\d)\d* \n", r"\1\2", text).replace(_INK, "currentColor")


def _legend(chart: Chart) -> str:
    def entry(sign: str, colour: str, text: str, value: str = "") -> str:
        shown_value = f" <b>{value}</b>" if value else ""
        return f'<span><i style="color:{colour}">{sign}</i> {escape(text)}{shown_value}</span>'

    named = [line for line in chart.lines if line.label and line.points][:_LEGEND_ENTRIES]
    entries = [
        entry("┅" if line.is_dashed else "━", line.colour, line.label, f"{line.points[-1].value:.4g}") for line in named
    ]
    if not all(math.isfinite(value) for line in chart.lines for value in line.points.values):
        entries.append(entry("✕", _NAN, "NaN or infinite"))
    if chart.checkpoints:
        entries.append(entry("▲", _CHECKPOINT, "checkpoint"))
    if chart.requeues:
        entries.append(entry("┊", _REQUEUE, "requeue"))
    if chart.forks:
        entries.append(entry("┊", _FORK, "fork"))
    return f'<div class="nbslurm-legend">{"".join(entries)}</div>'


def to_html(charts: list[Chart], look: Look, columns: int = _COLUMNS) -> str:
    """Return the charts as HTML that wraps in a narrow window.

    Titles and legends are text outside the SVG, so the browser can show them in any alphabet.
    """
    width = {1: 6.6, 2: 4.6}.get(len(charts), 3.1) if columns > 1 else 3.1
    cells = (
        f"<figure><figcaption>{escape(chart.title)}</figcaption>{_svg(chart, look, width)}{_legend(chart)}</figure>"
        for chart in charts
    )
    return f'<div class="nbslurm-charts">{"".join(cells)}</div>' if charts else ""
