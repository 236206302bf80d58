"""Starts a fork from its parent's checkpoint, so that what the user changed wins over what was saved.

A checkpoint holds what its run's optimizers and schedulers began with. Where the fork's begin otherwise, the user has
changed them; all else continues from the saved state.
"""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from notebook_slurm.private.lightning import Internals

KEY = "notebook_slurm_beginnings"
Group = dict[str, Any]
_RATES = ("lr", "initial_lr", "max_lr", "min_lr")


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


def _merged_group(saved: Group, began: Group, fresh: Group) -> Group:
    group: Group = _merged(saved, began, fresh) | {"params": fresh["params"]}
    if "initial_lr" in fresh and saved.get("initial_lr"):  # the schedule keeps its place, and is scaled
        group["lr"] = saved["lr"] * (group["initial_lr"] / saved["initial_lr"])
    elif "initial_lr" in saved:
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


def _follow_rates(scheduler: dict[str, Any], groups: list[Group]) -> None:
    """Schedulers keep copies of the rates."""
    if "base_lrs" in scheduler:
        scheduler["base_lrs"] = list(map(_base_rate, groups))
    if "_last_lr" in scheduler:
        scheduler["_last_lr"] = [group["lr"] for group in groups]
    for inner in scheduler.get("_schedulers", []):
        _follow_rates(inner, groups)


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
    def __init__(self, internals: Internals, rate: float | None, note: Callable[[str], None]) -> None:
        self._trainer, self._rate, self._note = internals.trainer, rate, note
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
        groups = [group for state in states for group in state["param_groups"]]
        if self._rate is not None:  # groups keep their proportions
            factor = self._rate / _base_rate(groups[0])
            for group in groups:
                group.update({name: group[name] * factor for name in _RATES if name in group})
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        fresh = [each.state_dict() for each in schedulers]
        checkpoint["lr_schedulers"] = _merged(checkpoint.get("lr_schedulers", fresh), began["schedulers"], fresh)
        for scheduler, state in zip(schedulers, checkpoint["lr_schedulers"], strict=False):
            for optimizer, its_state in zip(trainer.optimizers, states, strict=True):
                if getattr(scheduler, "optimizer", None) is optimizer:
                    _follow_rates(state, its_state["param_groups"])
        rates = ", ".join(dict.fromkeys(f"{float(group['lr']):.3g}" for group in groups))
        new = sorted(self._changed)
        afresh = f"; {', '.join(new[:4])}{f' and {len(new) - 4} more' * (len(new) > 4)} start afresh" * bool(new)
        self._note(f"forked at step {checkpoint['global_step']:,}, with learning rate {rates}{afresh}")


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
