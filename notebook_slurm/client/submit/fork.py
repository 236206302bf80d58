"""`run.fork`."""

import math
from numbers import Real
from pathlib import Path
from typing import Any

from notebook_slurm.client.submit import fit, session_capacity
from notebook_slurm.client.submit.common import Fork
from notebook_slurm.client.watching.tracker import Tracker
from notebook_slurm.config import options as option_rules
from notebook_slurm.errors import UsageError
from notebook_slurm.lifecycle.states import State

_KEPT = ("checkpoint_every", "max_requeues")
_LIMITS = ("max_epochs", "max_steps")


def _step_of(parent: Tracker, path: Path) -> int:
    if (known := parent.history.checkpoints.get(path.name)) and path.resolve().is_relative_to(parent.folder.path):
        return known.step
    # The job loads it in full, so this is also where a file that could run code is refused.
    return int(parent.outputs.read_checkpoint(path).get("global_step", 0))


def submit_fork(
    parent: Tracker, model: Any, checkpoint: str | Path, lr: float | None, options: dict[str, Any]
) -> Tracker | None:
    history, call = parent.history, option_rules.parse(options)
    parent.folder.require_own()
    if not history.traits.result_is_model:
        raise UsageError(f"Only a fit can be forked, and {parent.folder.id} is a {history.spec.kind}.")
    if isinstance(model, str | Path):
        raise UsageError(f'fork takes a model first: run.fork(checkpoint="{model}").')
    if lr is not None and not (isinstance(lr, Real) and 0 < lr < math.inf):
        raise UsageError(f"lr takes a number above zero, not {lr!r}.")
    if "ckpt_path" in call:
        raise UsageError("A fork starts from `checkpoint`; leave ckpt_path out.")
    state, path = parent.refresh().state, parent.outputs.find(checkpoint)
    if path.is_dir():
        raise UsageError("A sharded checkpoint cannot be forked; fit again with ckpt_path.")
    is_at_end = state is State.COMPLETED and path.name == history.result
    if is_at_end and not call.keys() & _LIMITS:
        raise UsageError(
            f"{parent.folder.id} has trained to its end, so say how far the fork goes: max_epochs or max_steps."
        )
    step, report = _step_of(parent, path), parent.progress().report
    epoch = (report and report.epoch) or 0
    if 0 <= (call.get("max_steps") or -1) <= step or (is_at_end and 0 <= (call.get("max_epochs") or -1) < epoch):
        raise UsageError(f"That limit counts from the start of {parent.folder.id}, and is behind its step {step:,}.")
    unpacked, before = parent.outputs.unpack(), history.submission.options
    if model is None:
        parent.outputs.definitions()
        model = parent.outputs.model
    if call.keys() & _LIMITS:  # the one that is given replaces both
        call = dict.fromkeys(_LIMITS, -1) | call
    call = (
        {name: before[name] for name in _LIMITS if name in before}
        | {"name": f"{history.spec.name.removesuffix('-fork')}-fork"}
        | call
    )
    inherited = session_capacity.allocation(before) | {name: before[name] for name in _KEPT if name in before}
    inherited["root"] = str(parent.folder.path.parent)
    work = unpacked.work
    about = Fork(
        path,
        (str(parent.folder.path), step),
        lr and float(lr),
        work.get("fork", {}).get("lr") or work.get("fork", {}).get("parents_lr"),
        inherited,
        work["trainer_class"],
        unpacked.definitions,
    )
    return fit.submit_fit(model, tuple(work["data"].values()), work["trainer"], call, about)
