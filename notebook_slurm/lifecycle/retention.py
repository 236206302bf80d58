"""Which checkpoints a run no longer needs."""

from collections.abc import Collection

from notebook_slurm.lifecycle.events import Checkpoint

KEPT = 2  # so that one is left if the newest turns out to be damaged


def surplus(checkpoints: Collection[Checkpoint]) -> list[Checkpoint]:
    """Return the checkpoints to drop.

    The last two that can be resumed stay, and so do those marked `keep`. One that a later checkpoint names in
    `replaces` goes in any case.
    """
    newest = [checkpoint.name for checkpoint in checkpoints if checkpoint.resumable][-KEPT:]
    replaced = {name for checkpoint in checkpoints for name in checkpoint.replaces}
    return [each for each in checkpoints if each.name in replaced or not (each.keep or each.name in newest)]


def surplus_once_completed(checkpoints: Collection[Checkpoint]) -> list[Checkpoint]:
    """Return what a fit needed only in order to be resumed. Its result, and those that the user asked for, stay."""
    return [checkpoint for checkpoint in checkpoints if not checkpoint.keep]
