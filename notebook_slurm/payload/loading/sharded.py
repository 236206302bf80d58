"""Puts a sharded checkpoint, which is a folder, together on the CPU."""

import importlib.util
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from notebook_slurm.errors import UsageError


@contextmanager
def _named_in_main(from_cells: Mapping[str, object]) -> Iterator[None]:
    """Put the cells' classes into `__main__` for a moment, which is where these libraries' plain pickle looks."""
    main = vars(sys.modules["__main__"])
    missing = {name: definition for name, definition in from_cells.items() if name not in main}
    main.update(missing)
    try:
        yield
    finally:
        for name in missing:
            del main[name]


def _load_deepspeed(path: Path, first_ranks_file: Path) -> dict[str, Any]:
    import torch

    if importlib.util.find_spec("deepspeed") is None:
        raise UsageError(
            f"{path} is DeepSpeed's checkpoint. To load it, run: {sys.executable} -m pip install deepspeed"
        )
    converter = importlib.import_module("deepspeed.utils.zero_to_fp32")
    weights = converter.get_fp32_state_dict_from_zero_checkpoint(path, first_ranks_file.parent.name)
    # That file also holds what Lightning and the model's own hooks added.
    checkpoint: dict[str, Any] = torch.load(first_ranks_file, "cpu", weights_only=False, mmap=True)
    return checkpoint | {"state_dict": weights}


def load(path: Path, from_cells: Mapping[str, object]) -> dict[str, Any]:
    """Return the checkpoint in this folder, whether DeepSpeed or torch wrote it."""
    from notebook_slurm.frameworks.lightning import private

    with _named_in_main(from_cells):
        if of_deepspeed := sorted(path.glob("*/*_model_states.pt")):
            return _load_deepspeed(path, of_deepspeed[0])
        return private.load_sharded(path)
