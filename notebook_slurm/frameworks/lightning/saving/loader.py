"""Follows one DataLoader through its epochs, leaving the user's object as it was between `iter()` calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from notebook_slurm.frameworks.lightning.saving.loader_workers import Collate, Start, WorkerStates
from notebook_slurm.private import torch as torch_private
from notebook_slurm.resume.randomness import Tape


class Indices:
    """Stands in for the loader's batch sampler, so that batches can be passed over without loading them."""

    def __init__(self, sampler: Any, on_first: Callable[[], None]) -> None:
        self._sampler = sampler
        self._on_first = on_first
        self._iterator: Iterator[Any] = iter(())
        self.tape: Tape | None = None
        self.to_skip = 0
        self.is_empty = False

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> "Indices":
        self._iterator = iter(() if self.is_empty else self._sampler)
        return self

    def __next__(self) -> Any:
        self._on_first()
        self.catch_up()
        return self._draw()

    def _draw(self) -> Any:
        return self.tape.call(self._iterator.__next__) if self.tape else next(self._iterator)

    def catch_up(self) -> None:
        while self.to_skip and not self.is_empty:
            self.to_skip -= 1
            self._draw()


class FollowedLoader:
    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self._field = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self.indices = Indices(getattr(loader, self._field), self._begin_epoch)
        self.workers = WorkerStates(loader.num_workers, loader.prefetch_factor or 0)
        self.same_workers = False  # as in the epoch before
        self._epoch_is_pending = False

    @property
    def draws_only_at_first(self) -> bool:
        """torch's own samplers take one seed from the global generator, and need no watching after that."""
        sampler = self.loader.batch_sampler
        known = (RandomSampler, SequentialSampler, DistributedSampler)
        if type(sampler) is not BatchSampler or type(sampler.sampler) not in known:
            return False
        return getattr(sampler.sampler, "generator", None) is None

    def _begin_epoch(self) -> None:
        # At the first index, when the last epoch's unused batches have all come back and no new one has.
        if self._epoch_is_pending:
            self._epoch_is_pending = False
            self.workers.begin_epoch(self.same_workers)

    @contextmanager
    def starting(self, with_indices: bool, worker_states: dict[int, bytes] | None) -> Iterator[None]:
        """Around `iter()`, which takes its own references to the stand-ins. Without states, an epoch begins."""
        loader = self.loader
        stand_ins: dict[str, Any] = {self._field: self.indices} if with_indices else {}
        if loader.num_workers:
            stand_ins["collate_fn"] = Collate(loader.collate_fn, self.workers.key)
        if worker_states:
            stand_ins["worker_init_fn"] = Start(loader.worker_init_fn, worker_states)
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
