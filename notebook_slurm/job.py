"""What a training loop of your own needs to be saved, resumed and watched.

    from notebook_slurm import job

    for step in job.steps(10_000, model=model, optimizer=optimizer):
        ...
        job.log(loss=loss)

The same code also runs outside a job, where nothing is saved or recorded.
"""

import sys
from collections.abc import Iterator
from typing import Any

from notebook_slurm.config import options
from notebook_slurm.errors import UsageError
from notebook_slurm.runtime.worker import link
from notebook_slurm.store.metrics import ProgressReport, frozen_number
from notebook_slurm.store.metrics.journal import STEPS

__all__ = ["log", "received", "steps"]


def steps(count: int, /, **objects: Any) -> Iterator[int]:
    """Count like `range(count)`, in a loop that can be saved between two steps and resumed there.

        for step in job.steps(10_000, model=model, optimizer=optimizer):
            ...

    Name everything that changes from step to step: objects with `state_dict` and `load_state_dict`, tensors, arrays,
    random generators, dicts and lists. The global random generators are always saved. Local variables and iterators
    are not, so draw each batch from `step` or from a `StatefulDataLoader`.

    A resumed job runs your code from the top. The loop then restores the named objects in place, and goes on from the
    step at which it was saved. Every rank must run the same loops. Outside a job this is a plain `range`.
    """
    if link.current is None:
        return iter(range(count))
    from notebook_slurm.workloads.steps import code_between, loops

    is_end_ignored = code_between.will_ignore_end(sys._getframe(1))  # noqa: SLF001 (it is documented)
    return loops.loops_of(link.current).run(count, objects, is_end_ignored)


def log(*, step: int | None = None, **metrics: Any) -> None:
    """Add numbers to the run's metrics, which the panel draws and `run.metrics` returns.

        job.log(loss=loss, accuracy=0.93)
        job.log(step=500, **{"val/loss": 0.21})

    Each value is one number, or a tensor or array that holds one. The call does not wait for the GPU or the disk.

    `step=` says at which step the values belong. Without it, they belong to the current step of `job.steps` or of a
    fit, counted from 1. If there is no such loop, each call is one step after the last. Logging a metric again at the
    same step replaces its value.

    A job can log up to 10,000 different names, each of up to 256 bytes in UTF-8. Past either limit, or if a value is
    not one number, this raises UsageError and logs nothing. It does nothing outside a job or on a rank other than 0.
    """
    current = link.current
    if current is None or current.rank != 0:
        return
    if current.shows_later_state:  # what this code logged the first time stands
        return
    values = {}
    for name, value in metrics.items():
        try:
            values[name] = frozen_number(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            raise UsageError(f"job.log takes single numbers, and {name} is {value!r:.60}.") from None
    if step is not None:
        step = _checked_step(step)
    elif current.counts_steps:
        step = current.step
    else:
        step = current.step + 1
    current.metrics.add(step, values)
    if not current.counts_steps:
        current.step = step
        current.metrics.progress = ProgressReport(step)


def _checked_step(step: Any) -> int:
    try:
        number = int(step)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise UsageError(f"job.log takes a whole number as its step, and got {step!r:.60}.") from None
    if number not in STEPS:
        raise UsageError(f"job.log takes a step between -2**62 and 2**62, and got {step!r:.60}.")
    return number


def received(name: str | int) -> bool:
    """Return whether `run.signal(name)` has been called since this last returned True.

        if job.received("USR1"):
            evaluate(model)

    `name` is a signal's name or number. Every rank gets True at the same call, so all ranks must make the same calls
    in the same order. Outside a job this is always False.
    """
    checked = options.signal_name(name)
    return link.current is not None and link.current.received(checked)
