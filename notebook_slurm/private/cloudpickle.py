"""Extends cloudpickle, so that it leaves the notebook's live classes alone and keeps its cells' file names."""

import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
from cloudpickle.cloudpickle import (
    _builtin_type,
    _class_setstate,
    _code_reduce,
    _make_skeleton_class,
    _make_skeleton_enum,
)

# A pickle calls the first to get `types.CodeType`, and the second to give a class its methods.
BUILTIN_TYPE, FINISH_CLASS = _builtin_type, _class_setstate
_ERASED_FILE_NAME = "<dynamic-code>"


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def stand_in_for_globals(self, namespace: dict[str, Any], stand_in: dict[str, Any]) -> None:
        """Pickle `stand_in` as the globals of every function whose real globals are `namespace`."""
        self.globals_ref[id(namespace)] = stand_in

    def reducer_override(self, value: Any) -> Any:
        # cloudpickle knows plain modules only, and torch.backends.cudnn is not one.
        if issubclass(type(value), types.ModuleType) and sys.modules.get(name := value.__name__) is value:
            return importlib.import_module, (name,)
        reduction = super().reducer_override(value)
        if reduction is not NotImplemented and reduction[0] in (_make_skeleton_class, _make_skeleton_enum):
            # With its tracking id, a class loaded in the process that defined it overwrites the live one.
            make, (*arguments, _tracking_id, extra), *rest = reduction
            return (make, (*arguments, None, extra), *rest)
        return reduction


def reduce_code(code: types.CodeType, file_name: str) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Reduce a code object as cloudpickle does, but with this file name."""
    make, arguments = _code_reduce(code)
    names = (_ERASED_FILE_NAME, code.co_filename)
    return make, tuple(file_name if isinstance(each, str) and each in names else each for each in arguments)
