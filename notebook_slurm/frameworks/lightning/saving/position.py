"""Saves a fit's place in its training data, and returns to that place on resume."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from enum import Enum, auto
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from notebook_slurm.frameworks.lightning.private import Internals
from notebook_slurm.frameworks.lightning.saving.loader import FollowedLoader
from notebook_slurm.private import torch as torch_private
from notebook_slurm.resume import reachable
from notebook_slurm.resume.randomness import DrawRecorder, Generators, States

Numbers = dict[str, dict[str, Any]]


class _Method(Enum):
    """How to return to a place in the data."""

    SKIP = auto()  # for one map-style DataLoader: its sampler is run forward, and nothing is loaded
    NATIVE = auto()  # for one loader that has `state_dict`: it is trusted with its own place
    REPLAY = auto()  # for anything else: the epoch's batches so far are fetched again and dropped


def _choose_method(loaders: list[Any]) -> _Method:
    loader, *others = loaders
    if others:
        return _Method.REPLAY
    dataset = getattr(loader, "dataset", None)
    is_stream = isinstance(dataset, IterableDataset)
    if hasattr(loader, "load_state_dict"):
        # Over a stream with no state of its own, StatefulDataLoader replays too, but with other random numbers.
        if is_stream and not hasattr(dataset, "state_dict"):
            return _Method.REPLAY
        return _Method.NATIVE
    is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return _Method.SKIP if is_plain and not is_stream else _Method.REPLAY


class DataPosition:
    """Follows the Trainer's training loaders, and can capture and restore their place in the epoch."""

    def __init__(self, internals: Internals, is_resuming: bool) -> None:
        self._internals = internals
        self._loaders: list[Any] = []
        self._followed: list[FollowedLoader] = []
        self._built_with: States = {}
        self._workers_started_with: States = {}
        self._worker_states: list[dict[int, bytes]] | None = None  # set while seeking
        self._is_exhausted = False
        self.build_with: States | None = None  # for the loaders of a resumed epoch, which may be drawn at random
        internals.before_building_loaders(self._before_building)
        internals.on_new_loaders(self._follow, keep_loader_states=not is_resuming)

    def _before_building(self) -> None:
        if self._internals.trainer.reload_dataloaders_every_n_epochs:
            generators = Generators({"datamodule": self._internals.trainer.datamodule})
            generators.restore(self.build_with or {})
            self._built_with = generators.capture()

    def _follow(self, combined: Any) -> None:
        self._combined, self._loaders = combined, list(combined.flattened)
        self._method = _choose_method(self._loaders)
        known = {id(each.loader): each for each in self._followed}
        self._followed = [
            known.get(id(loader)) or FollowedLoader(loader)
            for loader in self._loaders
            if isinstance(loader, DataLoader)
        ]
        self._generators = Generators(self.roots)
        self._namespaces = {
            path: vars(value)
            for path, value in reachable.walk(self.roots).items()
            if hasattr(value, "__dict__") and (isinstance(value, Dataset | Sampler) or reachable.is_users(value))
        }
        base = type(combined)
        hooks = {
            "__iter__": lambda _: self._start(lambda: base.__iter__(combined)),
            "__next__": lambda _: self._fetch(lambda: base.__next__(combined)),
        }
        combined.__class__ = type(base.__name__, (base,), hooks)

    @property
    def roots(self) -> dict[str, object]:
        return {f"train{index}": loader for index, loader in enumerate(self._loaders)}

    def _numbers(self) -> Numbers:
        """Return the public numeric attributes of the data's objects, such as a sampler's epoch or a crop size."""
        return {
            path: {
                name: value for name, value in namespace.items() if type(value) in (int, float, bool) and name[0] != "_"
            }
            for path, namespace in self._namespaces.items()
        }

    def _put_numbers(self, numbers: Numbers) -> None:
        for path in numbers.keys() & self._namespaces.keys():
            self._namespaces[path].update(numbers[path])

    def _new_recorder(self) -> None:
        once = self._method is _Method.NATIVE or (
            self._method is _Method.SKIP and self._followed[0].draws_only_at_first
        )
        self._recorder = DrawRecorder(self._generators, watched_calls=1) if once else DrawRecorder(self._generators)
        if self._method is _Method.SKIP:
            self._followed[0].indices.recorder = self._recorder

    def _start(self, start: Callable[[], Any]) -> Any:
        if self._worker_states is None:
            self._at_start = {"random": self._generators.capture(), "numbers": self._numbers()}
            if not any(map(torch_private.has_live_workers, self._loaders)):
                self._workers_started_with = self._at_start["random"]
            self._is_exhausted = False
            self._fetched = 0
            self._new_recorder()
        with ExitStack() as stack:
            for index, each in enumerate(self._followed):
                # A loader that is replayed from its start needs following only if its workers live on.
                if self._method is not _Method.REPLAY or each.loader.persistent_workers:
                    states = self._worker_states and self._worker_states[index]
                    stack.enter_context(each.starting(self._method is not _Method.NATIVE, states))  # type: ignore[arg-type]
            return start()

    def _fetch(self, fetch: Callable[[], Any]) -> Any:
        if self._is_exhausted:
            raise StopIteration
        try:
            batch = fetch() if self._method is _Method.SKIP else self._recorder.call(fetch)
        except StopIteration:
            self._is_exhausted = True
            raise
        self._fetched += 1
        return batch

    def _restart_point(self, done: int) -> int:
        """Return the batch from which loading starts again, when `done` batches have been trained on."""
        if self._method is _Method.NATIVE:
            return self._fetched
        if self._method is _Method.REPLAY:
            return 0
        # Go back to a batch of the first worker, so that each worker gets the same batches as before.
        return done - done % max(self._followed[0].loader.num_workers, 1)

    def capture(self) -> dict[str, Any]:
        done, fetcher = self._internals.batches_done, self._internals.fetcher
        point = self._restart_point(done)
        saved = {
            "done": done,
            "length": self._internals.trainer.num_training_batches,
            "fetched": self._fetched,
            "at_start": self._at_start,
            "numbers": self._numbers(),
            "built_with": self._built_with,
            "born_with": self._workers_started_with,
            "tape": self._recorder.capture(),
            "same_workers": [each.same_workers for each in self._followed],
            "workers": [each.workers.after(point) if point else each.workers.at_epoch_start for each in self._followed],
            "validation_workers": self._internals.live_validation_loaders(),
        }
        if self._method is _Method.NATIVE:
            prefetched = getattr(fetcher, "batches", [])
            saved["native"] = (self._loaders[0].state_dict(), prefetched, fetcher.done, self._is_exhausted)
        return saved

    def restore(self, saved: dict[str, Any]) -> list[str]:
        """Return to the saved place, and return the reasons why that is not exact.

        This leaves the random generators in any state, so restore them afterwards.
        """
        self.build_with = None
        self._start_validation_workers(saved)
        self._combined.reset()
        self._at_start, self._workers_started_with = saved["at_start"], saved["born_with"]
        self._worker_states, self._fetched, self._is_exhausted = saved["workers"], saved["fetched"], False
        point = self._fetched = self._restart_point(saved["done"])
        for each, states, same in zip(self._followed, saved["workers"], saved["same_workers"], strict=True):
            each.workers.start(states, point)
            each.workers.at_epoch_start, each.same_workers = states, same
        self._put_numbers(self._at_start["numbers"])
        if any(saved["same_workers"]) and self._method is not _Method.NATIVE:
            self._start_idle_workers()
        self._new_recorder()
        self._recorder.replay(saved["tape"])
        self._generators.restore(self._at_start["random"])
        if self._method is _Method.NATIVE:
            self._load_native(saved)
        else:
            self._seek(point, saved["done"])
        self._recorder.finish_replay()
        self._worker_states = None
        self._put_numbers(saved["numbers"])
        if self._recorder.overflowed:
            return ["the data draws from the global random generator too often to be replayed"]
        return []

    def restore_roughly(self, saved: dict[str, Any], scale: float) -> None:
        """Resume with another number of processes, at the same share of the epoch and in the same order."""
        self.build_with = None
        trainer = self._internals.trainer
        length = trainer.num_training_batches
        done = int(saved["done"] * (scale if length == float("inf") else length / saved["length"]))
        if saved["done"] < saved["length"]:
            done -= done % trainer.accumulate_grad_batches
        self._internals.move_to_batch(done)
        self._combined.reset()
        self._generators.restore(saved["at_start"]["random"])
        self._seek(done if self._method is _Method.SKIP else 0, done)

    def _start_validation_workers(self, saved: dict[str, Any]) -> None:
        # Persistent workers take a seed from the global generator only when they are first started.
        for loader, live in zip(self._internals.validation_loaders, saved["validation_workers"], strict=False):
            if live:
                iter(loader)

    def _start_idle_workers(self) -> None:
        self._generators.restore(self._workers_started_with)
        for each in self._followed:
            each.indices.is_empty, each.indices.recorder = True, None
        iter(self._combined)
        for each in self._followed:
            each.indices.is_empty = False

    def _seek(self, skipped: int, done: int) -> None:
        """Pass over `skipped` batches without loading them, then fetch and drop batches until `done` are behind."""
        fetcher = self._internals.fetcher
        if self._method is _Method.SKIP:
            self._followed[0].indices.to_skip = skipped
        iter(fetcher)
        if self._method is _Method.SKIP:
            self._followed[0].indices.skip_ahead()
        fetcher.fetched += skipped
        fetcher.done = fetcher.done or (fetcher.length is not None and skipped >= fetcher.length)
        with suppress(StopIteration):  # the data has shrunk, which the check of the next batch reports
            for _ in range(done - skipped):
                next(fetcher)

    def _load_native(self, saved: dict[str, Any]) -> None:
        fetcher = self._internals.fetcher
        state, prefetched, fetcher.done, self._is_exhausted = saved["native"]
        self._generators.restore(saved["tape"]["entries"].get(0, {}))
        self._loaders[0].load_state_dict(state)
        fetcher.iterator = iter(self._combined)
        fetcher.fetched, fetcher.batches = saved["fetched"], list(prefetched)
