"""Tracks the random states of a DataLoader's worker processes, which send them back with each batch."""

import itertools
import pickle
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import get_worker_info

from notebook_slurm.resume.randomness import Generators

_keys = itertools.count()
_by_key: "weakref.WeakValueDictionary[int, WorkerStates]" = weakref.WeakValueDictionary()


def _own_generators() -> Generators:
    info = get_worker_info()
    return Generators({"dataset": info and info.dataset})


def _receive_batch(key: int, worker: int, state: bytes, batch: Any) -> Any:
    if states := _by_key.get(key):
        states.arrived(worker, state)
    return batch


class _BatchWithState:
    """A batch and its worker's state. Unpickling it records the state, and gives the bare batch."""

    def __init__(self, *contents: Any) -> None:
        self._contents = contents

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive_batch, self._contents


class CollateWithState:
    """A `collate_fn` that runs the user's, and adds the worker's random state to the batch."""

    def __init__(self, collate: Callable[[Any], Any], key: int) -> None:
        self._collate, self._key = collate, key
        self._generators: Generators | None = None

    def __call__(self, samples: Any) -> _BatchWithState:
        batch, info = self._collate(samples), get_worker_info()
        self._generators = self._generators or _own_generators()
        return _BatchWithState(self._key, info and info.id, pickle.dumps(self._generators.capture()), batch)


class RestoringWorkerInit:
    """A `worker_init_fn` that runs the user's and then puts the saved state in place."""

    def __init__(self, users_init: Callable[[int], None] | None, states: dict[int, bytes]) -> None:
        self._users_init, self._states = users_init, states

    def __call__(self, worker: int) -> None:
        if self._users_init:
            self._users_init(worker)
        if worker in self._states:
            _own_generators().restore(pickle.loads(self._states[worker]))


class WorkerStates:
    """The recent random states of one loader's workers.

    Workers take batches in turn, so the n-th batch that arrives from a worker is batch `worker + n * workers` of the
    epoch.
    """

    def __init__(self, workers: int, prefetch: int) -> None:
        self.key = next(_keys)
        _by_key[self.key] = self
        self._workers = workers
        self._kept = prefetch * workers + 4
        self._arrivals: list[dict[int, bytes]] = [{} for _ in range(workers)]  # by the worker's count of batches
        self._counts = [0] * workers
        self.at_epoch_start: dict[int, bytes] = {}

    def _batches_made_by(self, worker: int, batches: int) -> int:
        return len(range(worker, batches, self._workers))

    def start(self, states: dict[int, bytes], batches: int = 0) -> None:
        """Start counting from the point at which `batches` of the epoch are made, and the workers have these states."""
        self._counts = [self._batches_made_by(worker, batches) for worker in range(self._workers)]
        self._arrivals = [
            {count: states[worker]} if worker in states else {} for worker, count in enumerate(self._counts)
        ]

    def begin_epoch(self, same_workers: bool) -> None:
        latest = {worker: arrivals[max(arrivals)] for worker, arrivals in enumerate(self._arrivals) if arrivals}
        self.at_epoch_start = latest if same_workers else {}
        self.start(self.at_epoch_start)

    def arrived(self, worker: int, state: bytes) -> None:
        count = self._counts[worker] = self._counts[worker] + 1
        self._arrivals[worker][count] = state
        self._arrivals[worker].pop(count - self._kept, None)

    def after(self, batches: int) -> dict[int, bytes]:
        """Return each worker's state at the point at which `batches` of the epoch were made."""
        found = (arrivals.get(self._batches_made_by(worker, batches)) for worker, arrivals in enumerate(self._arrivals))
        return {worker: state for worker, state in enumerate(found) if state}
