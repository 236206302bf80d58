"""A sweep's trials as a table of text."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from notebook_slurm.store.trials import Trial, Trials, TrialState

_ROWS = 30
_CONFIG_COLUMNS = 6


@dataclass(frozen=True)
class Table:
    caption: str
    titles: list[str]
    rows: list[list[str]]


def _short(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else str(value)[:40]


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in config.items():
        flat |= _flat(value) if isinstance(value, dict) else {name: value}
    return flat


def _varied_settings(configs: list[dict[str, Any]]) -> list[str]:
    """Return the settings that tell the trials apart, or all of them if there is only one trial."""
    names = dict.fromkeys(name for config in configs for name in config)
    return [name for name in names if len(configs) == 1 or len({str(config.get(name)) for config in configs}) > 1]


def _caption(trials: Trials, best: Trial | None, is_running: bool) -> str:
    counts = Counter(trial.shown_state(is_running) for trial in trials.each.values())
    caption = ", ".join(f"{count} {state}" for state, count in counts.items())
    if best and trials.metric:
        label = "best so far" if is_running else "best"
        caption += f" · {label}: {best.id}, {trials.metric} {_short(best.latest(trials.metric))}"
    return caption


def table(trials: Trials, is_running: bool) -> Table:
    """Return a table with the best trial first, then those that are running, then the rest from better to worse."""
    ranked, everyone = trials.ranked(), list(trials.each.values())
    best = ranked[0] if ranked else None
    running = [trial for trial in everyone if trial.state is TrialState.RUNNING]
    shown = list({trial.id: trial for trial in [*ranked[:1], *running, *ranked, *everyone]}.values())[:_ROWS]
    configs = [_flat(trial.config) for trial in shown]
    settings = _varied_settings(configs)[:_CONFIG_COLUMNS]
    reported = dict.fromkeys(name for trial in shown for name in trial.series)
    metrics = [trials.metric] if trials.metric else list(reported)[:2]
    rows = [
        [
            f"{trial.id} ★" if trial is best else trial.id,
            trial.shown_state(is_running).value,
            str(trial.iteration),
            *(_short(trial.latest(name)) for name in metrics),
            *(_short(config.get(name)) for name in settings),
            trial.cause[:80],
        ]
        for trial, config in zip(shown, configs, strict=True)
    ]
    return Table(_caption(trials, best, is_running), ["trial", "state", "results", *metrics, *settings, ""], rows)
