"""Puts a run's weights into the notebook's model, without losing any that the user made since."""

import weakref
from typing import Any

import torch
import xxhash

from notebook_slurm.errors import UsageError
from notebook_slurm.payload.data.buffers import storage_bytes

_loaded_by_us: dict[int, str] = {}


def fingerprint(model: torch.nn.Module) -> str:
    hashed = xxhash.xxh3_128()
    for tensor in model.state_dict().values():
        if isinstance(tensor, torch.Tensor) and not torch.nn.parameter.is_lazy(tensor) and not tensor.is_meta:
            dense = tensor.to_dense().cpu()
            if dense.numel():
                hashed.update(storage_bytes(dense.untyped_storage()))
    return hashed.hexdigest()


def user_changed(model: torch.nn.Module, as_submitted: str) -> bool:
    return fingerprint(model) not in (as_submitted, _loaded_by_us.get(id(model)))


def add_layers(model: torch.nn.Module, layers: dict[str, torch.nn.Module]) -> None:
    """Those that were made in the job."""
    present = dict(model.named_modules())
    for name, layer in layers.items():
        owner, _, attribute = name.rpartition(".")
        if name not in present and owner in present:
            setattr(present[owner], attribute, layer)


def put(model: Any, checkpoint: dict[str, Any], name: str) -> None:
    if hasattr(model, "on_load_checkpoint"):
        if not list(model.parameters()):
            model.configure_model()
        model.on_load_checkpoint(checkpoint)
    weights, own = checkpoint["state_dict"], model.state_dict()
    strict = getattr(model, "strict_loading", True)
    # Checked first, because load_state_dict copies what fits before it complains of the rest.
    misfits = sorted(weights.keys() ^ own.keys()) if strict else []
    misfits += [
        key
        for key in weights.keys() & own.keys()
        if isinstance(own[key], torch.Tensor)
        and not torch.nn.parameter.is_lazy(own[key])
        and own[key].shape != weights[key].shape
    ]
    if misfits:
        raise UsageError(f"The weights in {name} do not fit this {type(model).__name__}: see {', '.join(misfits[:3])}.")
    model.load_state_dict(weights, strict=strict)
    if id(model) not in _loaded_by_us:
        weakref.finalize(model, _loaded_by_us.pop, id(model), None)
    _loaded_by_us[id(model)] = fingerprint(model)
