"""Follows one DataLoader through its epochs, leaving the user's object as it was between `iter()` calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from notebook_slurm.frameworks.lightning.saving.loader_workers import (
    CollateWithState,
    RestoringWorkerInit,
    WorkerStates,
)
from notebook_slurm.private import torch as torch_private
from notebook_slurm.resume.randomness import DrawRecorder


class SkippingSampler:
    """Stands in for the loader's batch sampler, so that batches can be passed over without loading them."""

    def __init__(self, sampler: Any, before_each_index: Callable[[], None]) -> None:
        self._sampler = sampler
        self._before_each_index = before_each_index
        self._iterator: Iterator[Any] = iter(())
        self.recorder: DrawRecorder | None = None
        self.to_skip = 0
        self.is_empty = False

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> "SkippingSampler":
        self._iterator = iter(() if self.is_empty else self._sampler)
        return self

    def __next__(self) -> Any:
        self._before_each_index()
        self.skip_ahead()
        return self._draw()

    def _draw(self) -> Any:
        return self.recorder.call(self._iterator.__next__) if self.recorder else next(self._iterator)

    def skip_ahead(self) -> None:
        while self.to_skip and not self.is_empty:
            self.to_skip -= 1
            self._draw()


class FollowedLoader:
    """One DataLoader, with its place in the epoch and the random states of its workers."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader
        self._field = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self.indices = SkippingSampler(getattr(loader, self._field), self._begin_epoch)
        self.workers = WorkerStates(loader.num_workers, loader.prefetch_factor or 0)
        self.same_workers = False  # whether the workers are those of the epoch before
        self._epoch_is_pending = False

    @property
    def draws_only_at_first(self) -> bool:
        """Return whether the sampler is one of torch's, which draw only a seed, as an epoch starts."""
        sampler = self.loader.batch_sampler
        known = (RandomSampler, SequentialSampler, DistributedSampler)
        if type(sampler) is not BatchSampler or type(sampler.sampler) not in known:
            return False
        return getattr(sampler.sampler, "generator", None) is None

    def _begin_epoch(self) -> None:
        # This acts at the first index, when the last epoch's unused batches have all come back and no new one has.
        if self._epoch_is_pending:
            self._epoch_is_pending = False
            self.workers.begin_epoch(self.same_workers)

    @contextmanager
    def starting(self, with_indices: bool, worker_states: dict[int, bytes] | None) -> Iterator[None]:
        """Put our stand-ins into the loader for a call of `iter()`, which keeps its own references to them.

        With `worker_states`, an interrupted epoch continues. With None, a new epoch begins.
        """
        loader = self.loader
        stand_ins: dict[str, Any] = {self._field: self.indices} if with_indices else {}
        if loader.num_workers:
            stand_ins["collate_fn"] = CollateWithState(loader.collate_fn, self.workers.key)
        if worker_states:
            stand_ins["worker_init_fn"] = RestoringWorkerInit(loader.worker_init_fn, worker_states)
        if worker_states is None:
            self.same_workers, self._epoch_is_pending = torch_private.has_live_workers(loader), True
        originals = {name: getattr(loader, name) for name in stand_ins}
        try:
            for name, stand_in in stand_ins.items():
                torch_private.set_loader_field(loader, name, stand_in)
            yield
        finally:
            for name, original in originals.items():
                torch_private.set_loader_field(loader, name, original)
        self._begin_epoch()
