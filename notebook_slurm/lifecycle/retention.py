"""Which checkpoints a run no longer needs."""

from collections.abc import Collection

from notebook_slurm.lifecycle.events import Checkpoint
from notebook_slurm.lifecycle.history import History

KEPT = 2  # so that one is left if the newest turns out to be damaged


def surplus(checkpoints: Collection[Checkpoint]) -> list[Checkpoint]:
    """Return the checkpoints to drop.

    The last two that can be resumed stay, and so do those marked `keep`. One that a later checkpoint names in
    `replaces` goes in any case.
    """
    newest = [checkpoint.name for checkpoint in checkpoints if checkpoint.resumable][-KEPT:]
    replaced = {name for checkpoint in checkpoints for name in checkpoint.replaces}
    return [each for each in checkpoints if each.name in replaced or not (each.keep or each.name in newest)]


def surplus_once_completed(history: History) -> list[Checkpoint]:
    """Return the checkpoints that were needed only in order to resume. The result and those asked for stay."""
    checkpoints = history.checkpoints.values()
    has_own_result = history.traits.result_is_model  # for other work, the last checkpoint is what `load` gives
    return [each for each in checkpoints if each.name in history.outdated or (has_own_result and not each.keep)]
