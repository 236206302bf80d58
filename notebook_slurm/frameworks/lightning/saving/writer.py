"""Writes ordinary Lightning checkpoints, with every rank's extra state under one more key."""

import functools
from typing import Any

from notebook_slurm.frameworks.lightning import fork_start
from notebook_slurm.frameworks.lightning.private import Internals
from notebook_slurm.frameworks.lightning.save_channel import Line
from notebook_slurm.frameworks.lightning.saving import rank_states
from notebook_slurm.resume import verify
from notebook_slurm.runtime.worker.gates import Order


class Writer:
    def __init__(self, line: Line, internals: Internals) -> None:
        self._line, self._internals = line, internals
        self._count = 0
        self.last_name = ""
        self._beginnings: dict[str, Any] = {}

    def note_beginnings(self) -> None:
        """Before a checkpoint is loaded into the optimizers."""
        self._beginnings = fork_start.beginnings(self._internals.trainer)

    def write(self, order: Order, state: bytes | None, entries: dict[str, Any], **about: Any) -> str:
        """Call on every rank; `entries` replace the checkpoint's own. Returns the leader's verdict."""
        line, trainer = self._line, self._internals.trainer
        self._count += 1
        self.last_name = f"step-{trainer.global_step}-a{line.attempt_number}.{self._count}.ckpt"
        path = line.checkpoint_folder / self.last_name
        checkpoint = self._internals.dump_checkpoint() | entries | {fork_start.KEY: self._beginnings}
        if state is not None:
            every_rank_writes = not self._internals.saves_one_plain_file()
            checkpoint[rank_states.KEY] = rank_states.collect(state, line.rank, line.world_size, every_rank_writes)
        about["step"] = trainer.global_step
        if self._internals.saves_one_plain_file():
            return line.save(
                order, path, functools.partial(verify.write, checkpoint) if line.rank == 0 else None, **about
            )
        # It counts only once it is announced, so the strategy may write in place.
        trainer.strategy.save_checkpoint(checkpoint, path)
        trainer.strategy.barrier()
        return line.save(order, path, None, **about)
