"""Puts a run's weights into the notebook's model, without losing any that the user made since."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
import xxhash

from notebook_slurm.errors import UsageError
from notebook_slurm.payload.data.buffers import storage_bytes

_loaded_by_us: dict[int, str] = {}  # by a model's id, the fingerprint of the weights that we last put into it


def fingerprint(model: torch.nn.Module) -> str:
    """Return one hash over all the model's weights."""
    hashed = xxhash.xxh3_128()
    for tensor in model.state_dict().values():
        if isinstance(tensor, torch.Tensor) and not torch.nn.parameter.is_lazy(tensor) and not tensor.is_meta:
            dense = tensor.to_dense().cpu()
            if dense.numel():
                hashed.update(storage_bytes(dense.untyped_storage()))
    return hashed.hexdigest()


def user_changed(model: torch.nn.Module, as_submitted: str) -> bool:
    """Return whether the weights are neither those that were submitted nor those that we last loaded."""
    return fingerprint(model) not in (as_submitted, _loaded_by_us.get(id(model)))


def add_layers(model: torch.nn.Module, layers: dict[str, torch.nn.Module]) -> None:
    """Give the model those of the layers made in the job that it lacks."""
    present = dict(model.named_modules())
    for name, layer in layers.items():
        owner, _, attribute = name.rpartition(".")
        if name not in present and owner in present:
            setattr(present[owner], attribute, layer)


def _keys_that_do_not_fit(weights: Mapping[str, Any], own: Mapping[str, Any], strict: bool) -> list[str]:
    unmatched = sorted(weights.keys() ^ own.keys()) if strict else []
    of_another_shape = [
        key
        for key in sorted(weights.keys() & own.keys())
        if isinstance(own[key], torch.Tensor)
        and not torch.nn.parameter.is_lazy(own[key])
        and own[key].shape != weights[key].shape
    ]
    return unmatched + of_another_shape


def put(model: Any, checkpoint: dict[str, Any], name: str) -> None:
    """Load the checkpoint's weights into the model, or none of them if any does not fit. `name` is its file's."""
    if hasattr(model, "on_load_checkpoint"):
        if not list(model.parameters()):
            model.configure_model()
        model.on_load_checkpoint(checkpoint)
    weights, strict = checkpoint["state_dict"], getattr(model, "strict_loading", True)
    # Checked first, because load_state_dict copies what fits before it complains of the rest.
    if keys := _keys_that_do_not_fit(weights, model.state_dict(), strict):
        raise UsageError(f"The weights in {name} do not fit this {type(model).__name__}: see {', '.join(keys[:3])}.")
    model.load_state_dict(weights, strict=strict)
    _remember_as_loaded(model)


def copy(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """Give a module the weights of its trained copy, unless the user has changed its layers since."""
    if not _keys_that_do_not_fit(source.state_dict(), target.state_dict(), strict=True):
        target.load_state_dict(source.state_dict())
        _remember_as_loaded(target)


def _remember_as_loaded(model: torch.nn.Module) -> None:
    if id(model) not in _loaded_by_us:
        weakref.finalize(model, _loaded_by_us.pop, id(model), None)
    _loaded_by_us[id(model)] = fingerprint(model)
