"""`job.steps`: saving and resuming a loop that does not use Lightning."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from notebook_slurm.errors import UsageError
from notebook_slurm.resume import attributes, gpus, verify
from notebook_slurm.resume.ddp import DataParallel
from notebook_slurm.resume.randomness import Generators, is_generator
from notebook_slurm.resume.tensors import put_gradient
from notebook_slurm.runtime.worker.gates import Order
from notebook_slurm.runtime.worker.link import END_OF_LOOP, Interrupted, Link
from notebook_slurm.store.history import Checkpoint


class _Objects:
    """The objects named in one call of `job.steps`."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        for name, value in objects.items():
            kinds = (torch.Tensor, np.ndarray, dict, list, set)
            if not (hasattr(value, "load_state_dict") or isinstance(value, kinds) or is_generator(value)):
                raise UsageError(
                    f"job.steps cannot restore {name}, a {type(value).__name__}. Pass objects that have"
                    " load_state_dict, tensors, arrays, random generators, or a dict or list that holds the rest."
                )
        self._all = objects
        self._parallel = {
            name: DataParallel(value) for name, value in objects.items() if isinstance(value, DistributedDataParallel)
        }
        self._saved = {
            name: value.module if name in self._parallel else value
            for name, value in objects.items()
            if not is_generator(value)
        }

    def devices(self, has_used_a_gpu: bool = False) -> list[torch.device]:
        """Return the GPUs that the objects are on. A loop that names nothing on one may still draw numbers there."""
        return gpus.holding(self._all.values()) or gpus.current(only_if_started=not has_used_a_gpu) or [gpus.CPU]

    def _generators(self) -> Generators:
        return Generators(self._all, list(dict.fromkeys([*self.devices(), *gpus.current(only_if_started=True)])))

    def between_steps(self) -> None:
        for part in self._parallel.values():
            part.stop_watching()

    def capture(self) -> dict[str, Any]:
        modules = {name: value for name, value in self._saved.items() if isinstance(value, torch.nn.Module)}
        return {
            "objects": {
                name: value.state_dict() if hasattr(value, "state_dict") else value
                for name, value in self._saved.items()
            },
            "training": {name: [each.training for each in module.modules()] for name, module in modules.items()},
            # A loop that accumulates over several steps has gradients in flight.
            "gradients": {name: [each.grad for each in module.parameters()] for name, module in modules.items()},
            "parallel": {name: part.capture() for name, part in self._parallel.items()},
            "random": self._generators().capture(),
            "doubts": gpus.doubts(modules.values()),
        }

    def restore(self, saved: dict[str, Any]) -> list[str]:
        differing = []
        for name, value in self._saved.items():
            state = saved["objects"][name]
            if hasattr(value, "load_state_dict"):
                value.load_state_dict(state)
            elif not attributes.refill(value, state):
                with torch.no_grad():
                    value[...] = state.to(value.device) if isinstance(value, torch.Tensor) else state
        for name in self._parallel.keys() & saved["parallel"].keys():
            differing += self._parallel[name].restore(saved["parallel"][name])
        for name, modes in saved["training"].items():
            for module, training in zip(self._saved[name].modules(), modes, strict=True):
                module.training = training
            for parameter, gradient in zip(self._saved[name].parameters(), saved["gradients"][name], strict=True):
                put_gradient(parameter, gradient)
        now = self.capture()["objects"]
        differing += [
            f"{name} did not take its saved state"
            for name in now
            if verify.digest(now[name]) != verify.digest(saved["objects"][name])
        ]
        self._generators().restore(saved["random"])
        return differing


class Loops:
    """The `job.steps` loops of one attempt. Their steps are counted on from one loop to the next.

    Each loop is saved as it ends, so that a later attempt can pass through it and find its objects trained.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._index = -1
        self._saves = 0
        self._left_early: tuple[Path, dict[str, Any]] | None = None

    def _to_resume(self) -> Checkpoint | None:
        newest = self._link.resumes
        if newest is None or newest.loop <= self._index:
            return newest if newest and newest.loop == self._index else None
        ends = [each for each in self._link.history.checkpoints.values() if each.loop == self._index]
        return next((each for each in reversed(ends) if each.cause == END_OF_LOOP), None)

    def _resume(self, checkpoint: Checkpoint, objects: _Objects) -> int:
        link = self._link
        files = list(checkpoint.files)
        path = link.folder.checkpoints / files[link.rank % len(files)]
        devices = objects.devices()
        saved = verify.thaw(path, devices[0], devices)
        if devices == [gpus.CPU] and saved["random"].keys() & gpus.KINDS:  # it had started a GPU by then
            devices = objects.devices(has_used_a_gpu=True)
            saved = verify.thaw(path, devices[0], devices)
        differing = verify.differences(saved["conditions"], verify.conditions(link.world_size, devices[0]))
        differing += objects.restore(saved)
        link.step = checkpoint.step
        if checkpoint is link.resumes and (link.rank == 0 or differing):
            link.note(verify.verdict(checkpoint.step, differing, saved.get("doubts", [])))
        return int(saved["next"])

    def _file(self) -> Path:
        link = self._link
        self._saves += 1
        rank = f"-rank{link.rank}" if link.rank else ""
        return link.folder.checkpoints / f"step-{link.step}-a{link.attempt.number}.{self._saves}{rank}.pt"

    def _state(self, objects: _Objects, next_step: int) -> dict[str, Any]:
        conditions = verify.conditions(self._link.world_size, objects.devices()[0])
        return objects.capture() | {"next": next_step, "conditions": conditions}

    def _about(self, is_end: bool) -> dict[str, Any]:
        return {"step": self._link.step, "loop": self._index, "keep": is_end}

    def _save(self, order: Order, objects: _Objects, next_step: int, is_end: bool = False) -> str:
        write = functools.partial(verify.write, self._state(objects, next_step))
        return self._link.save(order, self._file(), write, **self._about(is_end))

    def _end_order(self) -> Order:
        return {"waits": False, "cause": END_OF_LOOP, "loop": self._index}

    def run(self, count: int, named: Mapping[str, Any]) -> Iterator[int]:
        link, objects = self._link, _Objects(named)
        if self._left_early:
            (written, about), self._left_early = self._left_early, None
            link.save(self._end_order(), written.with_name(written.name[1:-5]), written.replace, **about)
        self._index += 1
        link.counts_steps = True
        first = 0
        if checkpoint := self._to_resume():
            first = self._resume(checkpoint, objects)
        if link.stopped or (checkpoint and checkpoint.cause == END_OF_LOOP):
            return
        link.announce_loop()
        total = link.step + count - first
        for step in range(first, count):
            objects.between_steps()
            if order := link.save_order():
                verdict = self._save(order, objects, step)
                if verdict == "exit":
                    raise Interrupted
                if verdict == "stop":
                    link.stopped = True
                    return
            link.step += 1
            try:
                yield step
            except GeneratorExit:
                # A break and an exception look alike from here. Only a next loop proves that it was a break.
                with suppress(OSError, RuntimeError):
                    written = link.folder.checkpoints / f".{self._file().name}.part"
                    verify.write(self._state(objects, count), written)
                    self._left_early = (written, self._about(is_end=True))
                raise
            if link.rank == 0:
                link.metrics.progress = {"step": link.step, "total_steps": total}
        self._save(self._end_order(), objects, count, is_end=True)


loops_of = functools.cache(Loops)
