"""The place in the training data, and the three ways back to it.

skip:   one map-style DataLoader. Its sampler is run forward and nothing is loaded.
native: one loader that has `state_dict`, which is trusted with its own place.
replay: anything else. The epoch's batches so far are fetched again and dropped.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from notebook_slurm.frameworks.lightning.private import Internals
from notebook_slurm.frameworks.lightning.saving.loader import FollowedLoader
from notebook_slurm.private import torch as torch_private
from notebook_slurm.resume import reachable
from notebook_slurm.resume.randomness import Generators, States, Tape

Numbers = dict[str, dict[str, Any]]


def _way_back(loaders: list[Any]) -> str:
    loader, *others = loaders
    dataset = getattr(loader, "dataset", None)
    if others:
        return "replay"
    if hasattr(loader, "load_state_dict"):
        # Over a stream with no state of its own, StatefulDataLoader replays too, but with other random numbers.
        return "replay" if isinstance(dataset, IterableDataset) and not hasattr(dataset, "state_dict") else "native"
    is_plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return "skip" if is_plain and not isinstance(dataset, IterableDataset) else "replay"


class DataPosition:
    def __init__(self, internals: Internals, is_resuming: bool) -> None:
        self._internals = internals
        self._loaders: list[Any] = []
        self._followed: list[FollowedLoader] = []
        self._built_with: States = {}
        self._workers_born_with: States = {}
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
        self._way = _way_back(self._loaders)
        known = {id(each.loader): each for each in self._followed}
        self._followed = [
            known.get(id(loader)) or FollowedLoader(loader)
            for loader in self._loaders
            if isinstance(loader, DataLoader)
        ]
        self._generators = Generators(self.roots)
        self._holders = {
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
        """Such as a sampler's epoch, or a crop size that a hook changes."""
        return {
            path: {
                name: value for name, value in holder.items() if type(value) in (int, float, bool) and name[0] != "_"
            }
            for path, holder in self._holders.items()
        }

    def _put_numbers(self, numbers: Numbers) -> None:
        for path in numbers.keys() & self._holders.keys():
            self._holders[path].update(numbers[path])

    def _new_tape(self) -> None:
        once = self._way == "native" or (self._way == "skip" and self._followed[0].draws_only_at_first)
        self._tape = Tape(self._generators, watched_calls=1) if once else Tape(self._generators)
        if self._way == "skip":
            self._followed[0].indices.tape = self._tape

    def _start(self, start: Callable[[], Any]) -> Any:
        if self._worker_states is None:
            self._at_start = {"random": self._generators.capture(), "numbers": self._numbers()}
            if not any(map(torch_private.has_live_workers, self._loaders)):
                self._workers_born_with = self._at_start["random"]
            self._is_exhausted = False
            self._fetched = 0
            self._new_tape()
        with ExitStack() as stack:
            for index, each in enumerate(self._followed):
                # A loader that is replayed from its start needs following only if its workers live on.
                if self._way != "replay" or each.loader.persistent_workers:
                    states = self._worker_states and self._worker_states[index]
                    stack.enter_context(each.starting(self._way != "native", states))  # type: ignore[arg-type]
            return start()

    def _fetch(self, fetch: Callable[[], Any]) -> Any:
        if self._is_exhausted:
            raise StopIteration
        try:
            batch = fetch() if self._way == "skip" else self._tape.call(fetch)
        except StopIteration:
            self._is_exhausted = True
            raise
        self._fetched += 1
        return batch

    def _restart_point(self, done: int) -> int:
        """The batch from which the workers start again: the first of a round, so that each gets the same ones."""
        if self._way != "skip":
            return self._fetched if self._way == "native" else 0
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
            "born_with": self._workers_born_with,
            "tape": self._tape.capture(),
            "same_workers": [each.same_workers for each in self._followed],
            "workers": [each.workers.after(point) if point else each.workers.at_epoch_start for each in self._followed],
            "validation_workers": self._internals.live_validation_loaders(),
        }
        if self._way == "native":
            prefetched = getattr(fetcher, "batches", [])
            saved["native"] = (self._loaders[0].state_dict(), prefetched, fetcher.done, self._is_exhausted)
        return saved

    def restore(self, saved: dict[str, Any]) -> list[str]:
        """Leaves the random generators anywhere: they are restored last."""
        self.build_with = None
        self._start_validation_workers(saved)
        self._combined.reset()
        self._at_start, self._workers_born_with = saved["at_start"], saved["born_with"]
        self._worker_states, self._fetched, self._is_exhausted = saved["workers"], saved["fetched"], False
        point = self._fetched = self._restart_point(saved["done"])
        for each, states, same in zip(self._followed, saved["workers"], saved["same_workers"], strict=True):
            each.workers.start(states, point)
            each.workers.at_epoch_start, each.same_workers = states, same
        self._put_numbers(self._at_start["numbers"])
        if any(saved["same_workers"]) and self._way != "native":
            self._start_idle_workers()
        self._new_tape()
        self._tape.replay(saved["tape"])
        self._generators.restore(self._at_start["random"])
        if self._way == "native":
            self._load_native(saved)
        else:
            self._seek(point, saved["done"])
        self._tape.finish_replay()
        self._worker_states = None
        self._put_numbers(saved["numbers"])
        return ["the data draws from the global random generator too often to be replayed"] * self._tape.overflowed

    def restore_roughly(self, saved: dict[str, Any], scale: float) -> None:
        """For another number of processes: the same share of the epoch is done, in the same global order."""
        self.build_with = None
        trainer = self._internals.trainer
        length = trainer.num_training_batches
        done = int(saved["done"] * (scale if length == float("inf") else length / saved["length"]))
        if saved["done"] < saved["length"]:
            done -= done % trainer.accumulate_grad_batches
        self._internals.move_to_batch(done)
        self._combined.reset()
        self._generators.restore(saved["at_start"]["random"])
        self._seek(done if self._way == "skip" else 0, done)

    def _start_validation_workers(self, saved: dict[str, Any]) -> None:
        # Persistent workers take a seed from the global generator only when they are first started.
        for loader, live in zip(self._internals.validation_loaders, saved["validation_workers"], strict=False):
            if live:
                iter(loader)

    def _start_idle_workers(self) -> None:
        self._generators.restore(self._workers_born_with)
        for each in self._followed:
            each.indices.is_empty, each.indices.tape = True, None
        iter(self._combined)
        for each in self._followed:
            each.indices.is_empty = False

    def _seek(self, skipped: int, done: int) -> None:
        fetcher = self._internals.fetcher
        if self._way == "skip":
            self._followed[0].indices.to_skip = skipped
        iter(fetcher)
        if self._way == "skip":
            self._followed[0].indices.catch_up()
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
