"""Starts a fork from its parent's checkpoint, so that what the user changed wins over what was saved.

A checkpoint holds what its run's optimizers and schedulers began with. Where the fork's begin otherwise, the user has
changed them; all else continues from the saved state.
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


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value if type(value) in (int, float, bool, str) else float(value) if isinstance(value, float) else None


def beginnings(trainer: Any) -> dict[str, Any]:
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
    """What the user would call the learning rate."""
    return group.get("max_lr", _base_rate(group))


def _merged_group(saved: Group, began: Group, fresh: Group) -> Group:
    group: Group = _merged(saved, began, fresh) | {"params": fresh["params"]}
    if "initial_lr" in saved and "initial_lr" not in fresh:  # its scheduler is gone
        group["lr"] = fresh["lr"]
    return group


def _settings(group: Group) -> set[str]:
    return group.keys() - {*_RATES, "max_momentum", "base_momentum"}


def _merged_optimizer(saved: Any, began: list[Group], fresh: Any, now: list[Group], changed: set[str]) -> Any:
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


def _scale(state: dict[str, Any], factor: float) -> None:
    """Of a group, or of a scheduler, which keeps copies of the rates."""
    state.update({name: state[name] * factor for name in _RATES if name in state})
    state.update({name: [each * factor for each in state[name]] for name in _RATE_LISTS if name in state})
    for inner in state.get("_schedulers", []):
        _scale(inner, factor)


def _replay(configs: list[Any], saved: list[dict[str, Any]], checkpoint: dict[str, Any]) -> None:
    """Steps new schedulers to where the old ones were, since many work from the rate before and not from a formula."""
    counts = [
        old["last_epoch"]
        if old.keys() == config.scheduler.state_dict().keys() and "last_epoch" in old
        else checkpoint["global_step" if config.interval == "step" else "epoch"] // config.frequency
        for config, old in zip(configs, [*saved, *[{}] * len(configs)], strict=False)
    ]
    with warnings.catch_warnings(action="ignore"):  # of a scheduler that steps before its optimizer
        for step in range(max(counts)):
            for config, count in zip(configs, counts, strict=True):
                if step < count and not config.reduce_on_plateau:
                    config.scheduler.step()


def _rates(began: dict[str, Any]) -> list[Any]:
    return [_peak_rate(group) for groups in began["optimizers"] for group in groups]


def _guessed_beginnings(checkpoint: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """For a checkpoint that has none: the same parameters and schedulers, and the saved settings."""
    optimizers = [
        [
            _plain(group) | {"params": named["params"]}
            for group, named in zip(saved["param_groups"], groups, strict=False)
        ]
        for saved, groups in zip(checkpoint["optimizer_states"], now["optimizers"], strict=False)
    ]
    return {"optimizers": optimizers, "schedulers": now["schedulers"]}


class Branch:
    def __init__(self, internals: Internals, fork: dict[str, Any], note: Callable[[str], None]) -> None:
        self._trainer, self._note = internals.trainer, note
        self._rate, self._parents_rate = fork["lr"], fork["parents_lr"]
        self._callbacks = importlib.import_module(f"{internals.family}.callbacks")
        self._changed: set[str] = set()
        internals.on_checkpoint_read(self._fit_weights)
        internals.before_fit_start(self._fit_optimizers)

    def _fit_weights(self, checkpoint: dict[str, Any]) -> None:
        self._checkpoint = checkpoint
        saved, own = checkpoint["state_dict"], self._trainer.lightning_module.state_dict()
        self._changed = misfits(own, saved)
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

    def _fit_optimizers(self) -> None:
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
            _replay(configs, saved, checkpoint)
            schedulers = [each.scheduler.state_dict() for each in configs]
            for state, optimizer in zip(states, trainer.optimizers, strict=True):
                state["param_groups"] = optimizer.state_dict()["param_groups"]
            rate = rate or (self._parents_rate if has_same_rates else None)
        checkpoint["lr_schedulers"] = schedulers
        groups = [group for state in states for group in state["param_groups"]]
        if rate:  # groups keep their proportions
            factor = rate / _peak_rate(groups[0])
            for each in (*groups, *schedulers):
                _scale(each, factor)
        rates = ", ".join(dict.fromkeys(f"{float(group['lr']):.3g}" for group in groups))
        new = sorted(self._changed)
        afresh = f"; {', '.join(new[:4])}{f' and {len(new) - 4} more' * (len(new) > 4)} start afresh" * bool(new)
        self._note(f"forked at step {checkpoint['global_step']:,}, with learning rate {rates}{afresh}")


def record_rate(model: Any, rate: float | None) -> None:
    """For loggers and checkpoints. Call it once the optimizers are made, since they are to begin as the model says."""
    for name in model.hparams.keys() & {"lr", "learning_rate"} if rate else ():
        model.hparams[name] = rate


def misfits(own: dict[str, Any], saved: dict[str, Any]) -> set[str]:
    def fits(name: str) -> bool:
        is_shaped = isinstance(own[name], torch.Tensor) and not torch.nn.parameter.is_lazy(own[name])
        return name in saved and (not is_shaped or own[name].shape == saved[name].shape)

    return {name for name in own if not fits(name)}


def can_continue_exactly(path: Path, model: Any, state_key: str) -> bool:
    """Whether the place in the data and the random streams can be taken over too."""
    checkpoint = torch.load(path, "cpu", weights_only=False, mmap=True)
    own, saved = model.state_dict(), checkpoint["state_dict"]
    return state_key in checkpoint and own.keys() == saved.keys() and not misfits(own, saved)
