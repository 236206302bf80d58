"""Manages the fits of a `%%slurm` cell.

A resumed cell runs from the top. A fit that had ended is loaded instead of run, and the interrupted one goes on.
"""

import importlib
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from notebook_slurm.config.layout import device_count
from notebook_slurm.errors import UsageError
from notebook_slurm.frameworks.lightning import arguments, call_sites, managed
from notebook_slurm.frameworks.lightning.private import Internals
from notebook_slurm.frameworks.lightning.reporting import Reporter
from notebook_slurm.lifecycle.messages import AfterSave, CheckpointDetails, SaveOrder
from notebook_slurm.lifecycle.states import Cause
from notebook_slurm.resume import verify
from notebook_slurm.runtime.worker.link import Interrupted, Link, Stopped
from notebook_slurm.store import checkpoints

_AFTER_ALL_LOOPS = 1 << 32  # `job.steps` numbers its loops from 0
_calls: Counter[str] = Counter()


def _identify(link: Link) -> str:
    """Return a name for this fit that is the same in every attempt, and on every rank."""
    _calls[site := call_sites.of_caller()] += 1
    key = f"fit {_calls.total()}"
    if link.rank == 0:
        link.share(key, verify.digest([site, _calls[site]])[:8])
    while key not in link.shared:
        time.sleep(0.005)
    return link.shared[key]


class _FitChannel:
    """The link, as one of several fits sees it: with checkpoints and memos of its own."""

    def __init__(self, link: Link, trainer: Any) -> None:
        self._link, self._name = link, _identify(link)
        self._loop = _AFTER_ALL_LOOPS + int(self._name, 16)
        self.rank, self.world_size, self.attempt_number = link.rank, link.world_size, link.attempt_number
        self.checkpoint_folder = link.checkpoint_folder
        self.announce_loop, self.note, self.save_order = link.announce_loop, link.note, link.save_order
        self.expected_batch = link.expected_batch
        own = [each for each in link.history.checkpoints.values() if each.loop == self._loop]
        usable = [each for each in own if each.cause is Cause.END_OF_LOOP or each is link.resumes]
        self.resumes = next(
            (each for each in reversed(usable) if checkpoints.location(link.folder, each).exists()), None
        )
        self.is_resumed = self.resumes is not None
        self.resumes_from = checkpoints.location(link.folder, self.resumes) if self.resumes else None
        self.steps_before: int = self.recall("steps before")
        if not self.is_resumed:
            self.steps_before = max(link.step, link.attempt.resumes_step) - trainer.global_step
            self.remember("steps before", self.steps_before)

    def _own(self, name: str) -> str:
        return f"{self._name}-{name}"

    def recall(self, key: str) -> Any:
        return self._link.recall(self._own(key))

    def remember(self, key: str, value: object) -> None:
        self._link.remember(self._own(key), value)

    def record_next_batch(self, checkpoint: str, digest: str) -> None:
        self._link.record_next_batch(self._own(checkpoint), digest)

    def save(
        self, order: SaveOrder, path: Path, write: Callable[[Path], object] | None, details: CheckpointDetails
    ) -> AfterSave:
        details = replace(details, step=self.steps_before + details.step, loop=self._loop)
        if order.cause is Cause.RESULT:  # the cell goes on, so a later attempt may have to load this
            order, details = SaveOrder(Cause.END_OF_LOOP, loop=self._loop), replace(details, resumable=True)
        return self._link.save(order, path.with_name(self._own(path.name)), write, details)


def adapt(link: Link, given: dict[str, Any], family: str) -> dict[str, Any]:
    submission = link.history.submission
    adapted = arguments.for_job(link, given, importlib.import_module(family))
    devices, nodes = device_count(given.get("devices")), given.get("num_nodes")
    if devices == 1 and (nodes == 1 or (nodes is None and submission.nodes == 1)):  # as for testing on one rank
        return adapted | {"devices": 1, "num_nodes": 1}
    if devices not in (None, adapted["devices"]) or nodes not in (None, submission.nodes):
        raise UsageError(
            f"The Trainer's devices and num_nodes are not the job's {adapted['devices']} and {submission.nodes}."
            f" Add --ntasks-per-node {devices or adapted['devices']} --nodes {nodes or submission.nodes} to the magic."
        )
    return adapted


def fit(link: Link, trainer: Any, family: str, *args: Any, **kwargs: Any) -> None:
    internals = Internals(trainer, family)
    if trainer.world_size != link.world_size or internals.is_only_a_search():
        trainer.fit(*args, **kwargs)
        return
    if link.stopped:
        raise Stopped
    if not internals.saves_one_plain_file():
        raise UsageError("A sharded strategy cannot be resumed from a cell; give the model to %slurm_fit.")
    channel = _FitChannel(link, trainer)
    resumes, steps_before = channel.resumes, channel.steps_before
    if resumes and resumes.cause is Cause.END_OF_LOOP:
        managed.load_ended(channel, internals, *args, **kwargs)
        link.step = resumes.step
        return
    if link.history.submission.gpus > link.world_size and link.rank == 0 and not link.resumes:
        link.note(f'the Trainer uses {link.world_size} of the job\'s GPUs; strategy="ddp" gives it them all')
    reporter = Reporter(link, internals, steps_before)
    saver = managed.fit(channel, internals, reporter, *args, **kwargs)
    link.step, link.stopped = steps_before + trainer.global_step, saver.after_save is AfterSave.STOP
    reporter.announce_best()
    if saver.after_save is AfterSave.CONTINUE:
        saver.save_result(for_later_code=True)
        return
    saver.close_loggers()
    if saver.after_save is AfterSave.EXIT:
        raise Interrupted
