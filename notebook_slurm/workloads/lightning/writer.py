"""Writes ordinary Lightning checkpoints, with every rank's extra state under one more key."""

import functools
from typing import Any

import torch
import torch.distributed as dist

from notebook_slurm.private.lightning import Internals
from notebook_slurm.runtime.agreement import Order
from notebook_slurm.workloads.lightning import branching
from notebook_slurm.workloads.lightning.line import Line
from notebook_slurm.workloads.state import verify

KEY = "notebook_slurm"
VERSION = 1


def gather(value: Any, world_size: int) -> list[Any]:
    everyones = [value] * world_size
    if world_size > 1:
        dist.all_gather_object(everyones, value)
    return everyones


def rank_states(checkpoint: dict[str, Any]) -> list[bytes]:
    return [state.cpu().numpy().tobytes() for state in checkpoint[KEY]["ranks"]]


class Writer:
    def __init__(self, line: Line, internals: Internals) -> None:
        self._line, self._internals = line, internals
        self._count = 0
        self.last_name = ""
        self._beginnings: dict[str, Any] = {}

    def note_beginnings(self) -> None:
        """Before a checkpoint is loaded into the optimizers."""
        self._beginnings = branching.beginnings(self._internals.trainer)

    def write(self, order: Order, state: bytes | None, entries: dict[str, Any], **about: Any) -> str:
        """Call on every rank; `entries` replace the checkpoint's own. Returns the leader's verdict."""
        line, trainer = self._line, self._internals.trainer
        self._count += 1
        self.last_name = f"step-{trainer.global_step}-a{line.attempt_number}.{self._count}.ckpt"
        path = line.checkpoint_folder / self.last_name
        checkpoint = self._internals.dump_checkpoint() | entries | {branching.KEY: self._beginnings}
        if state is not None:
            # As tensors of bytes, so that torch's weights_only loading takes them and imports nothing.
            states = gather(state, line.world_size)
            ranks = [torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in states]
            checkpoint[KEY] = {"version": VERSION, "ranks": ranks}
        about["step"] = trainer.global_step
        if self._internals.saves_one_plain_file():
            return line.save(
                order, path, functools.partial(verify.write, checkpoint) if line.rank == 0 else None, **about
            )
        # It counts only once it is announced, so the strategy may write in place.
        trainer.strategy.save_checkpoint(checkpoint, path)
        trainer.strategy.barrier()
        return line.save(order, path, None, **about)
