"""Builds the lines about a run that a saved or exported notebook keeps, in which a live panel cannot be shown."""

import shlex
from html import escape

from notebook_slurm.ui.views.summary import Summary

_METRICS = 6


def attach_line(key: str) -> str:
    """Return the line of code that brings the run back in any kernel."""
    return f"run = %slurm_attach {shlex.quote(key) if not key.replace('-', '').isalnum() else key}"


def lines(summary: Summary, latest: dict[str, float], when: str) -> list[str]:
    metrics = ", ".join(f"{name[:40]} {value:.4g}" for name, value in list(latest.items())[:_METRICS])
    parts = [f"{summary.id} on {when}: {summary.state}", summary.reason[:200], summary.progress, metrics]
    return [" · ".join(filter(None, parts)), f"From any kernel: {attach_line(summary.id)}"]


def to_html(lines: list[str]) -> str:
    # Jupyter would typeset what stands between dollar signs, anywhere but in preformatted text.
    text = escape("\n".join(lines))
    return f'<pre style="margin:0;opacity:0.65;font-size:11px;white-space:pre-wrap">{text}</pre>'
