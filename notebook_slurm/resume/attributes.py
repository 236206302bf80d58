"""Attributes and globals that a fit changes: counters, lists of outputs, running sums, a copy of the weights."""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn

from notebook_slurm.resume import verify
from notebook_slurm.resume.signatures import signature, size_if_plain

Namespaces = Mapping[str, dict[str, Any]]
_SPARE_BYTES = 64 << 20


def refill(container: Any, value: Any) -> bool:
    """Restore in place, since other objects may hold the same container."""
    if type(container) is not type(value) or not isinstance(value, list | deque | dict | set):
        return False
    container.clear()
    (container.extend if isinstance(value, list | deque) else container.update)(value)
    return True


def _assign(namespace: dict[str, Any], name: str, value: Any) -> None:
    present = namespace.get(name)
    is_alike = isinstance(present, torch.Tensor) and isinstance(value, torch.Tensor)
    if is_alike and isinstance(present, nn.Parameter) and present.shape == value.shape:
        present.detach().copy_(value)  # an optimizer may hold it
    elif not refill(present, value):
        namespace[name] = value


class Attributes:
    """Built before the hooks that start a fit. They run again on resume, but then see other weights, so what
    they set is saved too, unless it is as large as a data set or describes the process that they ran in."""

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
        self._namespaces = self._find()
        self._after_hooks = self._signatures(hold=True)

    def _signatures(self, hold: bool = False) -> dict[tuple[str, str], object]:
        values = {
            (path, name): value
            for path, namespace in self._namespaces.items()
            for name, value in namespace.items()
            if name not in self._ignored and not str(name).startswith("__")
        }
        self._held += values.values() if hold else []
        return {key: signature(value, self._owned) for key, value in values.items()}

    def _describe(self, key: tuple[str, str], by_hooks: bool) -> tuple[str, Any] | None:
        value = self._namespaces[key[0]][key[1]]
        if (size := size_if_plain(value, self._owned)) is None:
            is_machinery = (
                by_hooks or id(value) in self._owned or (callable(value) and not isinstance(value, nn.Module))
            )
            return None if is_machinery else ("unsaved", None)
        if by_hooks and isinstance(value, str | torch.device):
            return None
        if by_hooks and size > self._largest:
            return "digest", verify.digest(value)
        if isinstance(value, nn.Module) and any(value is each for each in self._held):
            return "weights", verify.freeze(value.state_dict())
        try:
            return "count" if by_hooks and isinstance(value, int) else "value", verify.freeze(value)
        except Exception:
            return "unsaved", None

    def capture(self) -> dict[tuple[str, str], tuple[str, Any]]:
        saved = {}
        for key, now in self._signatures().items():
            by_hooks = key in self._after_hooks and now == self._after_hooks[key]
            is_unchanged = by_hooks and key in self._before_hooks and now == self._before_hooks[key]
            if not is_unchanged and (described := self._describe(key, by_hooks)):
                saved[key] = described
        # A flag such as `is_open` must not come back without the thing that it stands for.
        lacking = {path for (path, _), (how, _) in saved.items() if how == "unsaved"}
        return {
            (path, name): described
            for (path, name), described in saved.items()
            if path not in lacking or name == "training" or self._namespaces[path][name] is not True
        }

    def restore(self, saved: dict[tuple[str, str], tuple[str, Any]], is_resized: bool) -> list[str]:
        differing = []
        for (path, name), (how, content) in saved.items():
            label, namespace = f"{path}.{name}".lstrip(".:"), self._namespaces.get(path)
            if how == "unsaved":
                differing.append(f"{label} changed in training and cannot be saved")
            elif namespace is None or (how == "digest" and verify.digest(namespace.get(name)) != content):
                differing.append(f"{label} is not as it was")
            elif how == "weights":
                namespace[name].load_state_dict(verify.thaw(content, self._device))
            elif how == "value" or (how == "count" and not is_resized):
                _assign(namespace, name, verify.thaw(content, self._device))
        return differing
