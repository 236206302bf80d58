"""Loads a checkpoint from outside the user's run folders. It may be a download, and a pickle can run any code."""

import enum
import importlib
import os
import pickle
import re
import sys
import types
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from notebook_slurm.errors import UsageError
from notebook_slurm.payload import code_copy
from notebook_slurm.store.folder import RunFolder

TRUST_EVERY_FILE = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"  # torch's own switch
# Tensors, and what hyperparameters usually hold. Calling one of these only makes an object and fills it with data.
_PLAIN_DATA = re.compile(
    r"""torch\._utils\._rebuild_(tensor_v[23]|parameter|parameter_with_state|sparse_tensor) | _codecs\.encode
    | torch\.(Size|device|b?float\d+|u?int\d+|complex\d+|bool|storage\.UntypedStorage|serialization\._get_layout)
    | (builtins|__builtin__)\.(dict|list|tuple|set|frozenset|int|long|float|complex|bool|str|unicode|x?range|slice)
    | collections\.(OrderedDict|Counter|defaultdict|deque) | argparse\.Namespace | types\.SimpleNamespace
    | datetime\.(date|time|datetime|timedelta|timezone) | pathlib(\._local)?\.(Pure)?(Posix)?Path | typing\.Any
    | torch\.(nn\.functional|_C\._nn)\.([a-z][a-z_]*elu6?|silu|mish|soft(max|plus)|[a-z][a-z_1]*_(loss|entropy))
    | functools\.partial | numpy\.dtype | numpy\._?core\.multiarray\.scalar
    | (lightning\.fabric|lightning_fabric)\.utilities\.data\.AttributeDict
    | omegaconf\.(dictconfig\.DictConfig|listconfig\.ListConfig|base\.\w*Metadata|nodes\.\w+Node)""",
    re.VERBOSE,
)
CellClasses = Callable[[], Mapping[str, object]]  # by name; called only if the file names one


def is_from_own_run(path: str | Path) -> bool:
    """Return whether the file lies in one of the user's run folders, where only their own jobs write."""
    folders = map(RunFolder, Path(path).resolve().parents)
    return any(each.spec_file.is_file() and each.events.is_file() and each.is_own for each in folders)


def _refusal(path: str | Path, why: str) -> UsageError:
    return UsageError(
        f"{path} lies outside your runs' folders, and {why}, which could run code as it is loaded."
        f' If you trust it, set os.environ["{TRUST_EVERY_FILE}"] = "1" and submit or load again.'
    )


def _is_harmless_class(found: object) -> bool:
    import torch

    if not isinstance(found, type):
        return False
    is_of_torch = found.__module__.startswith(("torch.nn.modules.", "torch.optim."))
    if is_of_torch and issubclass(
        found, torch.nn.Module | torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler
    ):
        return True
    # By where it was defined, since a notebook's namespace also holds what it imported, such as subprocess.Popen.
    return issubclass(found, enum.Enum) or code_copy.is_users_module(found.__module__)


def _with_harmless_objects(file: IO[bytes], path: str | Path, cell_classes: CellClasses, device: str) -> Any:
    import numpy
    import torch

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if _PLAIN_DATA.fullmatch(f"{module}.{name}"):
                return super().find_class(module, name)
            # An array is pickled as an empty one that is then filled. Its real constructor could read any memory.
            if re.fullmatch(r"numpy\.ndarray|numpy\._?core\.multiarray\._reconstruct", f"{module}.{name}"):
                return lambda *_: numpy.empty(0)
            if code_copy.is_users_package(module):
                importlib.import_module(module)
            found = cell_classes().get(name) if module == "__main__" else None
            found = found or getattr(sys.modules.get(module), name, None)
            if _is_harmless_class(found):
                return found
            raise _refusal(path, f"holds {module}.{name}")

    module = types.SimpleNamespace(
        __name__="pickle", Unpickler=Unpickler, load=lambda file, **_: Unpickler(file).load()
    )
    return torch.load(file, device, pickle_module=module, weights_only=False)


def is_trusted(path: str | Path) -> bool:
    """Return whether the file may be unpickled in full: one of the user's runs wrote it, or they trust every file."""
    return is_from_own_run(path) or os.environ.get(TRUST_EVERY_FILE, "").lower() in ("1", "y", "yes", "true")


def require_loadable(path: str) -> None:
    """Refuse in the kernel what the job would refuse after its wait in the queue."""
    if not is_trusted(path) and (os.path.isdir(path) or zipfile.is_zipfile(path)):
        with suppress(RuntimeError):  # it is not in torch's format, and a plugin of the Trainer's may read it
            load(path, lambda: vars(sys.modules["__main__"]), device="meta")  # which reads no tensor


def load(path: str | Path, cell_classes: CellClasses, device: str = "cpu") -> dict[str, Any]:
    """Load tensors, plain data and objects of the user's own classes onto the CPU, and refuse anything else."""
    import fsspec
    import torch

    if os.path.isdir(path):
        raise _refusal(path, "is a sharded checkpoint")
    with fsspec.open(str(path), "rb") as file:
        try:
            checkpoint: dict[str, Any] = torch.load(file, device, weights_only=True)
        except pickle.UnpicklingError:
            file.seek(0)
            checkpoint = _with_harmless_objects(file, path, cell_classes, device)
    return checkpoint
