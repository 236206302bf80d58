"""Starts a fork from its parent's checkpoint, so that what the user changed wins over what was saved.

A checkpoint holds the settings that its run's optimizers and schedulers began with. Where the fork's begin with other
settings, the user has changed them. Everything else continues from the saved state.

Three versions are compared throughout: `saved` is the parent's state at the checkpoint, `began` is the parent's at its
start, and `fresh` (or `now`, as plain data) is what the fork has just built.
"""

import importlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from notebook_slurm.frameworks.lightning.private import Internals

KEY = "notebook_slurm_beginnings"
Group = dict[str, Any]
_RATES = ("lr", "initial_lr", "max_lr", "min_lr")
_RATE_LISTS = ("base_lrs", "max_lrs", "_last_lr")
_WEIGHTS_NAMED = 4


def _plain(value: Any) -> Any:
    """Return the value as plain data that can be compared and loaded safely. Other objects become None."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if type(value) in (int, float, bool, str):
        return value
    if isinstance(value, float):  # such as NumPy's float64
        return float(value)
    return None


def beginnings(trainer: Any) -> dict[str, Any]:
    """Return the settings of the Trainer's optimizers and schedulers as plain data, with parameters by name."""
    names = {id(parameter): name for name, parameter in trainer.lightning_module.named_parameters()}
    optimizers = [
        [
            _plain(group | {"params": [names.get(id(each)) for each in group["params"]]})
            for group in optimizer.param_groups
        ]
        for optimizer in trainer.optimizers
    ]
    return {
        "optimizers": optimizers,
        "schedulers": [_plain(each.scheduler.state_dict()) for each in trainer.lr_scheduler_configs],
    }


def _merged(saved: Any, began: Any, fresh: Any) -> Any:
    """Return the saved state, with the fresh value wherever that differs from what the parent began with."""
    if began == _plain(fresh):
        return saved
    if all(isinstance(each, dict) for each in (saved, began, fresh)):
        return {key: _merged(saved[key], began.get(key), fresh[key]) if key in saved else fresh[key] for key in fresh}
    if all(isinstance(each, list) and len(each) == len(fresh) for each in (fresh, saved, began)):
        return list(map(_merged, saved, began, fresh))
    return fresh


def _base_rate(group: Group) -> Any:
    return group.get("initial_lr", group["lr"])


def _peak_rate(group: Group) -> Any:
    """Return what the user would call the learning rate: a schedule's peak, or else its base rate."""
    return group.get("max_lr", _base_rate(group))


def _merged_group(saved: Group, began: Group, fresh: Group) -> Group:
    group: Group = _merged(saved, began, fresh) | {"params": fresh["params"]}
    if "initial_lr" in saved and "initial_lr" not in fresh:  # its scheduler is gone
        group["lr"] = fresh["lr"]
    return group


def _settings(group: Group) -> set[str]:
    return group.keys() - {*_RATES, "max_momentum", "base_momentum"}


def _merged_optimizer(saved: Any, began: list[Group], fresh: Any, now: list[Group], changed: set[str]) -> Any:
    """Return an optimizer's state_dict for the fork. Parameters in `changed` lose their saved state."""

    def places(groups: list[Group], named: list[Group]) -> dict[str, int]:
        pairs = zip(groups, named, strict=False)
        return {
            name: place for group, its in pairs for place, name in zip(group["params"], its["params"], strict=False)
        }

    if began == now and not changed:
        return saved
    if _settings(saved["param_groups"][0]) != _settings(fresh["param_groups"][0]):  # another kind of optimizer
        return fresh
    old, groups = places(saved["param_groups"], began), fresh["param_groups"]
    if len(saved["param_groups"]) == len(began) == len(groups):
        groups = list(map(_merged_group, saved["param_groups"], began, groups))
    kept = {name: place for name, place in places(groups, now).items() if name not in changed}
    state = {place: saved["state"][old[name]] for name, place in kept.items() if old.get(name) in saved["state"]}
    return {"state": state, "param_groups": groups}


def _scale_rates(state: dict[str, Any], factor: float) -> None:
    """Multiply the learning rates of a parameter group, or the copies of them that a scheduler keeps."""
    state.update({name: state[name] * factor for name in _RATES if name in state})
    state.update({name: [each * factor for each in state[name]] for name in _RATE_LISTS if name in state})
    for inner in state.get("_schedulers", []):
        _scale_rates(inner, factor)


def _steps_taken(config: Any, saved: dict[str, Any], checkpoint: dict[str, Any]) -> int:
    """Return how often this scheduler would have stepped by the time of the checkpoint."""
    is_same_kind = saved.keys() == config.scheduler.state_dict().keys()
    if is_same_kind and "last_epoch" in saved:
        return int(saved["last_epoch"])
    counter = "global_step" if config.interval == "step" else "epoch"
    return int(checkpoint[counter] // config.frequency)


def _advance_schedulers(configs: list[Any], saved: list[dict[str, Any]], checkpoint: dict[str, Any]) -> None:
    """Step new schedulers to where the old ones were, since many compute each rate from the one before."""
    counts = [
        _steps_taken(config, saved[index] if index < len(saved) else {}, checkpoint)
        for index, config in enumerate(configs)
    ]
    with warnings.catch_warnings(action="ignore"):  # torch warns of a scheduler that steps before its optimizer
        for step in range(max(counts)):
            for config, count in zip(configs, counts, strict=True):
                if step < count and not config.reduce_on_plateau:
                    config.scheduler.step()


def _rates(began: dict[str, Any]) -> list[Any]:
    return [_peak_rate(group) for groups in began["optimizers"] for group in groups]


def _guessed_beginnings(checkpoint: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """Stand in for missing `beginnings`: assume the fork's parameters and schedulers, and saved settings."""
    optimizers = [
        [
            _plain(group) | {"params": named["params"]}
            for group, named in zip(saved["param_groups"], groups, strict=False)
        ]
        for saved, groups in zip(checkpoint["optimizer_states"], now["optimizers"], strict=False)
    ]
    return {"optimizers": optimizers, "schedulers": now["schedulers"]}


class ForkStart:
    """Edits the parent's checkpoint while Lightning loads it, so that it suits the fork's model and optimizers."""

    def __init__(self, internals: Internals, fork: dict[str, Any], note: Callable[[str], None]) -> None:
        self._trainer, self._note = internals.trainer, note
        self._rate, self._parents_rate = fork["lr"], fork["parents_lr"]
        self._callbacks = importlib.import_module(f"{internals.family}.callbacks")
        self._changed: set[str] = set()
        internals.on_checkpoint_read(self._adapt_weights)
        internals.before_fit_start(self._adapt_optimizers)

    def _adapt_weights(self, checkpoint: dict[str, Any]) -> None:
        self._checkpoint = checkpoint
        saved, own = checkpoint["state_dict"], self._trainer.lightning_module.state_dict()
        self._changed = mismatched_weights(own, saved)
        if own and self._changed >= own.keys():
            raise ValueError("no weight of the checkpoint fits this model, by name and shape; fit it afresh instead")
        for name in saved.keys() - own.keys():
            del saved[name]
        saved.update({name: own[name] for name in self._changed})
        # The fork keeps its own best files, patience and clock. It would otherwise delete its parent's best.
        afresh = (self._callbacks.Checkpoint, self._callbacks.EarlyStopping, self._callbacks.Timer)
        for callback in self._trainer.callbacks:
            if isinstance(callback, afresh):
                checkpoint.get("callbacks", {}).pop(callback.state_key, None)

    def _adapt_optimizers(self) -> None:
        trainer, checkpoint = self._trainer, self._checkpoint
        now, states = beginnings(trainer), [optimizer.state_dict() for optimizer in trainer.optimizers]
        checkpoint.setdefault("optimizer_states", states)  # it may hold only weights
        began = checkpoint.get(KEY) or _guessed_beginnings(checkpoint, now)
        known = zip(checkpoint["optimizer_states"], began["optimizers"], states, now["optimizers"], strict=False)
        merged = [_merged_optimizer(*each, self._changed) for each in known]
        checkpoint["optimizer_states"] = states = merged + states[len(merged) :]
        configs, saved = trainer.lr_scheduler_configs, checkpoint.get("lr_schedulers", [])
        schedulers = _merged(saved, began["schedulers"], [each.scheduler.state_dict() for each in configs])
        rate, has_same_rates = self._rate, _rates(began) == _rates(now)
        is_new_schedule = not has_same_rates or began["schedulers"] != now["schedulers"] or len(saved) != len(configs)
        if is_new_schedule and not all(each.reduce_on_plateau for each in configs):
            _advance_schedulers(configs, saved, checkpoint)
            schedulers = [each.scheduler.state_dict() for each in configs]
            for state, optimizer in zip(states, trainer.optimizers, strict=True):
                state["param_groups"] = optimizer.state_dict()["param_groups"]
            if not rate and has_same_rates:
                rate = self._parents_rate
        checkpoint["lr_schedulers"] = schedulers
        groups = [group for state in states for group in state["param_groups"]]
        if rate:  # groups keep their proportions
            factor = rate / _peak_rate(groups[0])
            for each in (*groups, *schedulers):
                _scale_rates(each, factor)
        self._note(_describe_fork(checkpoint["global_step"], groups, sorted(self._changed)))


def _describe_fork(step: int, groups: list[Group], new_weights: list[str]) -> str:
    rates = ", ".join(dict.fromkeys(f"{float(group['lr']):.3g}" for group in groups))
    text = f"forked at step {step:,}, with learning rate {rates}"
    if not new_weights:
        return text
    names = ", ".join(new_weights[:_WEIGHTS_NAMED])
    if len(new_weights) > _WEIGHTS_NAMED:
        names += f" and {len(new_weights) - _WEIGHTS_NAMED} more"
    return f"{text}; {names} start afresh"


def record_rate(model: Any, rate: float | None) -> None:
    """Put the fork's learning rate into the model's hyperparameters, for loggers and checkpoints.

    Call this after the optimizers are made, since they must begin with the rate that the model had.
    """
    if rate:
        for name in model.hparams.keys() & {"lr", "learning_rate"}:
            model.hparams[name] = rate


def mismatched_weights(own: dict[str, Any], saved: dict[str, Any]) -> set[str]:
    """Return the names of the model's weights that the checkpoint lacks, or has in another shape."""

    def fits(name: str) -> bool:
        is_shaped = isinstance(own[name], torch.Tensor) and not torch.nn.parameter.is_lazy(own[name])
        return name in saved and (not is_shaped or own[name].shape == saved[name].shape)

    return {name for name in own if not fits(name)}


def can_continue_exactly(path: Path, model: torch.nn.Module, state_key: str) -> bool:
    """Return whether the fork can also take over its parent's place in the data and random streams."""
    checkpoint = torch.load(path, "cpu", weights_only=False, mmap=True)
    own, saved = model.state_dict(), checkpoint["state_dict"]
    return state_key in checkpoint and own.keys() == saved.keys() and not mismatched_weights(own, saved)
