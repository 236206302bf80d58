"""A sweep's trials as a table of text."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from notebook_slurm.store.trials import Trial, Trials

_ROWS = 30
_CONFIG_COLUMNS = 6


@dataclass(frozen=True)
class Table:
    caption: str
    titles: list[str]
    rows: list[list[str]]


def _short(value: object) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)[:40]


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in config.items():
        flat |= _flat(value) if isinstance(value, dict) else {name: value}
    return flat


def table(trials: Trials, is_running: bool) -> Table:
    """The best trial, then those that are running, then the rest from better to worse."""

    def state(trial: Trial) -> str:
        return trial.shown_state(is_running)

    ranked, everyone = trials.ranked(), list(trials.each.values())
    in_order = [*ranked[:1], *(trial for trial in everyone if trial.state == "running"), *ranked, *everyone]
    shown = list({trial.id: trial for trial in in_order}.values())[:_ROWS]
    configs = [_flat(trial.config) for trial in shown]
    keys = dict.fromkeys(key for config in configs for key in config)
    varied = [key for key in keys if len({str(config.get(key)) for config in configs}) > 1 or len(shown) == 1]
    metrics = [trials.metric] if trials.metric else list({name: 0 for trial in shown for name in trial.series})[:2]
    rows = [
        [trial.id + " ★" * (trial in ranked[:1]), state(trial), str(trial.iteration)]
        + [_short(trial.latest(name)) for name in metrics]
        + [_short(config.get(key)) for key in varied[:_CONFIG_COLUMNS]]
        + [trial.cause[:80]]
        for trial, config in zip(shown, configs, strict=True)
    ]
    caption = ", ".join(f"{count} {name}" for name, count in Counter(map(state, everyone)).items())
    if ranked and trials.metric:
        score = _short(ranked[0].latest(trials.metric))
        caption += f" · best{' so far' * is_running}: {ranked[0].id}, {trials.metric} {score}"
    return Table(caption, ["trial", "state", "results", *metrics, *varied[:_CONFIG_COLUMNS], ""], rows)
