"""Keeps each of the user's loggers to one history over all attempts, with no step lost or doubled."""

import csv
import importlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from notebook_slurm.frameworks.lightning import private
from notebook_slurm.frameworks.lightning.private import Internals
from notebook_slurm.frameworks.lightning.save_channel import SaveChannel
from notebook_slurm.store.folder import whole_file


def _rows(logger: Any) -> Iterator[list[str]]:
    """Yield the rows of a CSVLogger's file, which does not exist until something is logged."""
    with suppress(FileNotFoundError), open(logger.experiment.metrics_file_path, newline="") as file:
        yield from csv.reader(file)


class Loggers:
    """The Trainer's loggers on rank 0, which continue in the versions that earlier attempts opened."""

    def __init__(self, channel: SaveChannel, internals: Internals) -> None:
        family = internals.family
        self._all = internals.trainer.loggers if channel.rank == 0 else []
        kinds = importlib.import_module(f"{family}.loggers")
        self._csv, self._tensorboard, self._wandb = (
            [logger for logger in self._all if isinstance(logger, kind)]
            for kind in (kinds.CSVLogger, kinds.TensorBoardLogger, kinds.WandbLogger)
        )
        self._csv_rows = [0] * len(self._csv)
        versioned = [*self._csv, *self._tensorboard, *self._wandb]
        earlier_versions = channel.recall("logger_versions") or []
        # Left to itself each would open a new version, and ModelCheckpoint would forget its best with the folder.
        for logger, version in zip(versioned, earlier_versions, strict=False):
            private.set_logger_version(logger, version)
        for index, logger in enumerate(self._csv):
            if channel.is_resumed:
                private.open_csv_keeping_rows(logger, family)
            else:  # it may hold an earlier fit's rows
                logger.save()
                self._csv_rows[index] = max(sum(1 for _ in _rows(logger)) - 1, 0)
            private.wrap(logger.experiment, "log_metrics", self._counter(index))
        for logger in self._wandb:
            _ = logger.experiment  # starting its run gives it its id
        if versioned:
            channel.remember("logger_versions", [logger.version for logger in versioned])

    def _counter(self, index: int) -> Callable[..., None]:
        def count(log: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            self._csv_rows[index] += 1
            log(*args, **kwargs)

        return count

    def flush(self) -> None:
        for logger in self._csv:
            logger.save()
        for logger in self._tensorboard:
            logger.experiment.flush()

    def capture(self) -> dict[str, Any]:
        return {"csv_rows": list(self._csv_rows)}

    def restore(self, saved: dict[str, Any], next_step: int) -> None:
        """Drop what was logged after the checkpoint, since it is about to be logged again."""
        for index, logger in enumerate(self._csv):
            self._csv_rows[index] = saved["csv_rows"][index]
            logger.experiment.metrics.clear()
            path = Path(logger.experiment.metrics_file_path)
            if path.exists():
                with whole_file(path) as part, part.open("w", newline="") as new:
                    csv.writer(new).writerows(islice(_rows(logger), 1 + self._csv_rows[index]))
        for logger in self._tensorboard:
            logger.experiment.close()
            logger.experiment.purge_step = next_step  # takes effect as the next event opens a new file

    def close(self, finished: bool, left_early: bool) -> None:
        """Finalize the loggers if the fit was left before Lightning did so, and end the runs of wandb."""
        if left_early:
            for logger in self._all:
                logger.finalize("success" if finished else "finished")
        for logger in self._wandb:
            logger.experiment.finish()  # or its upload would be cut short when the job ends
