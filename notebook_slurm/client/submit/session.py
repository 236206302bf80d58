"""`ns.session`."""

import sys
import types
from typing import Any

from notebook_slurm.client.session import Session
from notebook_slurm.client.submit import common, session_capacity, session_choice
from notebook_slurm.config import secrets, settings
from notebook_slurm.config.layout import plan
from notebook_slurm.errors import UsageError
from notebook_slurm.payload import code_copy, versions

# They describe the kernel, read a job's settings as they are imported, or may start a GPU or threads.
_NOT_PRELOADED = {versions.PYTHON, "IPython", "ipykernel", "ipywidgets", "ray", "tensorflow", "keras", "jax", "flax"}
_NOT_PRELOADED |= {"cupy", "cudf", "cuml", "mpi4py", "horovod", "deepspeed", "bitsandbytes", "vllm", "polars", "pytest"}


def _notebooks_libraries() -> list[str]:
    values = list(vars(sys.modules["__main__"]).values())
    modules = [each.__name__ for each in values if isinstance(each, types.ModuleType)]
    modules += [str(each.__module__) for each in values if isinstance(each, type | types.FunctionType)]
    libraries = versions.of(modules).keys() - _NOT_PRELOADED
    return sorted({name for name in modules if name.partition(".")[0] in libraries})


def session(**options: Any) -> Session:
    """Hold an allocation with the libraries imported. This notebook's later runs start in it, each in a fresh fork.

    If the notebook has a session with these options already, that one is returned.
    """
    call = common.parse_call(options)
    for name in call.keys() & {"after", "check", "save_signal"}:
        raise UsageError(f"{name} is an option of a run, not of a session.")
    resolved = settings.resolve(call)
    for name in ("after", "check", "save_signal"):
        resolved.pop(name, None)
    plan(resolved, "fit")
    for name in filter(code_copy.is_users_package, resolved.get("preload", [])):
        raise UsageError(f"{name} is your own code, and runs would not see your edits to it; leave it out of preload.")
    folder, spec, resolved = common.plan("session", "session", resolved)
    if common.is_dry(folder, spec, resolved):
        return None  # type: ignore[return-value]
    if present := session_choice.current():
        if session_capacity.allocation(present.tracker.history.submission.options) == session_capacity.allocation(
            resolved
        ):
            return present
        raise UsageError(f"{present.id} is open, with other options. Stop it first: %slurm_session stop")
    resolved.setdefault("preload", _notebooks_libraries())
    spec.import_paths = []
    with common.building(folder):
        folder.add_request("memo", key="secrets", value=secrets.tags(spec.withheld, salt=str(spec.created)))
        started = common.queue(folder, spec, resolved)
    assert isinstance(started, Session)
    started.use()
    return started
