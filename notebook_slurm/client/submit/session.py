"""`ns.session`."""

import sys
import types
from collections.abc import Mapping

from notebook_slurm.client.submit import common, session_capacity, session_choice
from notebook_slurm.client.submit.run_folder import building
from notebook_slurm.client.watching.tracker import Tracker
from notebook_slurm.config import secrets, settings
from notebook_slurm.config.layout import plan
from notebook_slurm.errors import UsageError
from notebook_slurm.lifecycle.events import SessionSecrets
from notebook_slurm.lifecycle.kinds import Kind
from notebook_slurm.payload import code_copy, versions
from notebook_slurm.store import index

_ONLY_FOR_RUNS = ("after", "check", "save_signal")
# They describe the kernel, read a job's settings as they are imported, or may start a GPU or threads.
_NOT_PRELOADED = {versions.PYTHON, "IPython", "ipykernel", "ipywidgets", "ray", "tensorflow", "keras", "jax", "flax"}
_NOT_PRELOADED |= {"cupy", "cudf", "cuml", "mpi4py", "horovod", "deepspeed", "bitsandbytes", "vllm", "polars", "pytest"}


def _notebooks_libraries() -> list[str]:
    values = list(vars(sys.modules["__main__"]).values())
    modules = [each.__name__ for each in values if isinstance(each, types.ModuleType)]
    modules += [str(each.__module__) for each in values if isinstance(each, type | types.FunctionType)]
    libraries = versions.of(modules).keys() - _NOT_PRELOADED
    return sorted({name for name in modules if name.partition(".")[0] in libraries})


def submit_session(given: Mapping[str, object]) -> Tracker | None:
    call = common.parse_call(given)
    if misplaced := [name for name in _ONLY_FOR_RUNS if name in call]:
        raise UsageError(f"{misplaced[0]} is an option of a run, not of a session.")
    options = {name: value for name, value in settings.resolve(call).items() if name not in _ONLY_FOR_RUNS}
    plan(options, Kind.FIT)
    if own := next(filter(code_copy.is_users_package, options.get("preload", [])), None):
        raise UsageError(f"{own} is your own code, and runs would not see your edits to it; leave it out of preload.")
    folder, spec, options = common.plan(Kind.SESSION, "session", options)
    if common.print_if_dry_run(folder, spec, options):
        return None
    if present := session_choice.current():
        if session_capacity.allocation(present.history.submission.options) == session_capacity.allocation(options):
            return present
        raise UsageError(f"{present.folder.id} is open, with other options. Stop it first: %slurm_session stop")
    options.setdefault("preload", _notebooks_libraries())
    spec.import_paths = []
    with building(folder):
        folder.add_request(SessionSecrets(secrets.tags(spec.withheld, salt=str(spec.created))))
        started = common.queue(folder, spec, options)
    index.set_session(folder.path, settings.default_root())
    return started
