"""The unpickler for everything in a run's folder, whichever Python wrote it and whichever devices are here."""

import dataclasses
import functools
import importlib
import operator
import pickle
import types
from collections.abc import Iterable
from typing import IO, Any

from notebook_slurm.payload.data import devices
from notebook_slurm.payload.loading import other_python
from notebook_slurm.payload.loading.other_python import Recompiler
from notebook_slurm.private import cloudpickle
from notebook_slurm.private import torch as torch_private
from notebook_slurm.store import pickled_names


class Unpickler(pickle.Unpickler):
    """Unpickles a file of any released format.

    `placement` says where tensors go that were on a GPU. A `recompiler` is needed for what another Python wrote.
    """

    def __init__(
        self,
        file: IO[bytes],
        *,
        placement: devices.Placement = devices.on_cpu,
        recompiler: Recompiler | None = None,
        buffers: Iterable[object] = (),
        encoding: str = "ASCII",
    ) -> None:
        super().__init__(file, buffers=buffers, encoding=encoding)
        self._placement, self._recompiler = placement, recompiler

    def find_class(self, module: str, name: str) -> Any:
        module = pickled_names.current_module(module)
        if (module, name) == torch_private.STORAGE_LOADER:
            return functools.partial(torch_private.load_storage, self._placement)
        if self._recompiler and name == "ForwardRef":  # whose insides differ in every version
            return other_python.Inert
        try:
            # Python 3.13 alone keeps pathlib's classes in a module of their own.
            found = super().find_class("pathlib" if module == "pathlib._local" else module, name)
        except (ImportError, AttributeError):
            if self._recompiler and other_python.is_standard(module):
                return other_python.missing(module, name)
            raise
        if found is devices.on_own_device:
            return self._placement
        return found if self._recompiler is None else self._for_another_python(found)

    def _for_another_python(self, found: Any) -> Any:
        def builtin_type(name: str) -> object:
            return self._recompiler if found(name) is types.CodeType else found(name)

        def finish_class(kind: type, state: object) -> None:
            found(kind, state)
            other_python.restore_dataclass_methods(kind)

        if found is cloudpickle.BUILTIN_TYPE:
            return builtin_type
        if found is cloudpickle.FINISH_CLASS:
            return finish_class
        if found is importlib.import_module:
            return other_python.import_module
        if found is operator.getitem:
            return other_python.subscript
        if found is dataclasses.Field:
            return other_python.AnyField
        return other_python.AnyOptions if found is other_python.DATACLASS_OPTIONS_TYPE else found
