"""Saves the attributes and globals that a fit changes, such as counters, running sums or a copy of the weights."""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from enum import StrEnum
from typing import Any

import torch
from torch import nn

from notebook_slurm.resume import verify
from notebook_slurm.resume.signatures import signature, size_if_plain

Namespaces = Mapping[str, dict[str, Any]]
Key = tuple[str, str]  # the path of an object, and the name of its attribute
Saved = dict[Key, tuple[str, Any]]  # for each attribute, the value of a SavedAs and what was saved
_SPARE_BYTES = 64 << 20


class SavedAs(StrEnum):
    """How an attribute is kept. Checkpoints hold these as plain strings, so the values must not change."""

    VALUE = "value"
    WEIGHTS = "weights"  # a module's state_dict, to be loaded into the module that is there
    COUNT = "count"  # an integer from a start-up hook, which may depend on the number of processes
    DIGEST = "digest"  # too large to save, so it is only compared
    UNSAVED = "unsaved"  # it has changed, and cannot be saved


def refill(container: Any, value: Any) -> bool:
    """Give a container the value's contents in place, since others may hold it too. Return whether that worked."""
    if type(container) is not type(value) or not isinstance(value, list | deque | dict | set):
        return False
    container.clear()
    if isinstance(value, list | deque):
        container.extend(value)
    else:
        container.update(value)
    return True


def _assign(namespace: dict[str, Any], name: str, value: Any) -> None:
    present = namespace.get(name)
    is_alike = isinstance(present, torch.Tensor) and isinstance(value, torch.Tensor)
    if is_alike and isinstance(present, nn.Parameter) and present.shape == value.shape:
        present.detach().copy_(value)  # an optimizer may hold it
    elif not refill(present, value):
        namespace[name] = value


class Attributes:
    """Notices which attributes change, and saves and restores those. Build it before a fit's start-up hooks.

    The hooks run again on resume, but then see other weights. So what they set is saved too, unless it is as large as a
    data set or describes the process that they ran in.
    """

    def __init__(
        self, find: Callable[[], Namespaces], ignored: Collection[str], model: nn.Module, device: torch.device
    ) -> None:
        self._find, self._ignored, self._device = find, ignored, device
        self._owned = {id(part) for part in (*model.modules(), *model.parameters(), *model.buffers())}
        self._largest = _SPARE_BYTES + 4 * sum(each.numel() * each.element_size() for each in model.parameters())
        self._held: list[object] = []  # so that ids are not reused
        self._namespaces = find()
        self._before_hooks = self._after_hooks = self._signatures(hold=True)

    def begin_training(self) -> None:
        """Note the attributes as the start-up hooks have left them."""
        self._namespaces = self._find()
        self._after_hooks = self._signatures(hold=True)

    def _signatures(self, hold: bool = False) -> dict[Key, object]:
        values = {
            (path, name): value
            for path, namespace in self._namespaces.items()
            for name, value in namespace.items()
            if name not in self._ignored and not str(name).startswith("__")
        }
        if hold:
            self._held.extend(values.values())
        return {key: signature(value, self._owned) for key, value in values.items()}

    def _save_one(self, key: Key, by_hooks: bool) -> tuple[SavedAs, object] | None:
        """Return how to keep a changed attribute and what to keep, or None if it need not be kept."""
        path, name = key
        value = self._namespaces[path][name]
        if (size := size_if_plain(value, self._owned)) is None:
            is_function = callable(value) and not isinstance(value, nn.Module)
            if by_hooks or id(value) in self._owned or is_function:
                return None
            return SavedAs.UNSAVED, None
        if by_hooks and isinstance(value, str | torch.device):  # such as a host's name or a folder of this attempt
            return None
        if by_hooks and size > self._largest:
            return SavedAs.DIGEST, verify.digest(value)
        if isinstance(value, nn.Module) and any(value is each for each in self._held):
            return SavedAs.WEIGHTS, verify.to_bytes(value.state_dict())
        try:
            frozen = verify.to_bytes(value)
        except Exception:  # pickling a user's value can raise anything; the resume names the attribute
            return SavedAs.UNSAVED, None
        if by_hooks and isinstance(value, int):
            return SavedAs.COUNT, frozen
        return SavedAs.VALUE, frozen

    def capture(self) -> Saved:
        """Return the attributes that have changed since before the start-up hooks."""
        saved = {}
        for key, now in self._signatures().items():
            by_hooks = key in self._after_hooks and now == self._after_hooks[key]
            is_unchanged = by_hooks and key in self._before_hooks and now == self._before_hooks[key]
            if not is_unchanged and (kept := self._save_one(key, by_hooks)):
                saved[key] = kept
        # A flag such as `is_open` must not come back without the thing that it stands for.
        incomplete = {path for (path, _), (how, _) in saved.items() if how is SavedAs.UNSAVED}
        return {
            (path, name): (how.value, content)
            for (path, name), (how, content) in saved.items()
            if path not in incomplete or name == "training" or self._namespaces[path][name] is not True
        }

    def restore(self, saved: Saved, is_resized: bool) -> list[str]:
        """Put the saved attributes back, and return the reasons why the resume is not exact."""
        differing = []
        for (path, name), (how, content) in saved.items():
            label, namespace = f"{path}.{name}".lstrip(".:"), self._namespaces.get(path)
            if how == SavedAs.UNSAVED:
                differing.append(f"{label} changed in training and cannot be saved")
            elif namespace is None or (how == SavedAs.DIGEST and verify.digest(namespace.get(name)) != content):
                differing.append(f"{label} is not as it was")
            elif how == SavedAs.WEIGHTS:
                namespace[name].load_state_dict(verify.load(content, self._device))
            elif how == SavedAs.VALUE or (how == SavedAs.COUNT and not is_resized):
                _assign(namespace, name, verify.load(content, self._device))
        return differing
