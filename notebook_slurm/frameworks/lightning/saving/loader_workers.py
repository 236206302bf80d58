"""The random state of a DataLoader's worker processes, which rides back with each batch."""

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


def _arrive(key: int, worker: int, state: bytes, batch: Any) -> Any:
    if states := _by_key.get(key):
        states.arrived(worker, state)
    return batch


class _Parcel:
    """Unpickles, in the training process, as the bare batch."""

    def __init__(self, *contents: Any) -> None:
        self._contents = contents

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, self._contents


class Collate:
    def __init__(self, collate: Callable[[Any], Any], key: int) -> None:
        self._collate, self._key = collate, key
        self._generators: Generators | None = None

    def __call__(self, samples: Any) -> _Parcel:
        batch, info = self._collate(samples), get_worker_info()
        self._generators = self._generators or _own_generators()
        return _Parcel(self._key, info and info.id, pickle.dumps(self._generators.capture()), batch)


class Start:
    """A `worker_init_fn` that runs the user's and then puts the saved state in place."""

    def __init__(self, users: Callable[[int], None] | None, states: dict[int, bytes]) -> None:
        self._users, self._states = users, states

    def __call__(self, worker: int) -> None:
        if self._users:
            self._users(worker)
        if worker in self._states:
            _own_generators().restore(pickle.loads(self._states[worker]))


class WorkerStates:
    """Workers take batches in turn, so a worker's n-th arrival of an epoch is batch `worker + n * workers`."""

    def __init__(self, workers: int, prefetch: int) -> None:
        self.key = next(_keys)
        _by_key[self.key] = self
        self._workers = workers
        self._kept = prefetch * workers + 4
        self._arrivals: list[dict[int, bytes]] = [{} for _ in range(workers)]  # by how many had come with it
        self._counts = [0] * workers
        self.at_epoch_start: dict[int, bytes] = {}

    def _share(self, worker: int, batches: int) -> int:
        return len(range(worker, batches, self._workers))

    def start(self, states: dict[int, bytes], batches: int = 0) -> None:
        """The workers have these states once `batches` of the epoch are made."""
        self._counts = [self._share(worker, batches) for worker in range(self._workers)]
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
        found = (arrivals.get(self._share(worker, batches)) for worker, arrivals in enumerate(self._arrivals))
        return {worker: state for worker, state in enumerate(found) if state}
