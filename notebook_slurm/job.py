"""For loops that do not use Lightning. Outside a job all of this is harmless.

from notebook_slurm import job

for step in job.steps(10_000, model=model, optimizer=optimizer):
    ...
    job.log(loss=loss)
"""

from collections.abc import Iterator
from typing import Any

from notebook_slurm.config import options
from notebook_slurm.errors import UsageError
from notebook_slurm.runtime.worker import link
from notebook_slurm.store.metrics import frozen_number

__all__ = ["log", "received", "steps"]


def steps(count: int, /, **objects: Any) -> Iterator[int]:
    """Like `range(count)`, but it saves the named objects when asked and resumes with them.

    Name whatever changes from step to step: anything with `state_dict` and `load_state_dict`, tensors, arrays,
    random generators, and dicts or lists. The global random generators are always included.
    """
    if link.current is None:
        return iter(range(count))
    from notebook_slurm.workloads.steps import loops_of

    return loops_of(link.current).run(count, objects)


def log(*, step: int | None = None, **metrics: Any) -> None:
    """Add numbers to the run's metrics. Only rank 0's count; `step` defaults to the steps done."""
    current = link.current
    if current is None or current.rank != 0:
        return
    values = {}
    for name, value in metrics.items():
        try:
            values[name] = frozen_number(value)
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(f"job.log takes single numbers, and {name} is {value!r:.60}.") from None
    if not current.counts_steps:
        current.step = current.step + 1 if step is None else int(step)
        current.metrics.progress = {"step": current.step}
    current.metrics.add(current.step if step is None else int(step), values)


def received(name: str | int) -> bool:
    """True once after `run.signal(name)`, on every rank at the same call. All ranks must call it alike."""
    checked = options.signal_name(name)
    return link.current is not None and link.current.received(checked)
