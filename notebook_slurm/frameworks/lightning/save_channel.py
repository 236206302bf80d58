"""What a managed fit needs from whoever orders its saves: the job's leader, or a sweep's driver."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from notebook_slurm.lifecycle.messages import AfterSave, CheckpointDetails, SaveOrder


class SaveChannel(Protocol):
    rank: int
    world_size: int
    attempt_number: int
    checkpoint_folder: Path
    is_resumed: bool  # an earlier attempt has saved, in this fit or a later one
    resumes_from: Path | None

    def announce_loop(self) -> None: ...
    def note(self, text: str) -> None: ...
    def recall(self, key: str) -> Any: ...
    def remember(self, key: str, value: object) -> None: ...
    def expected_batch(self) -> str | None: ...
    def record_next_batch(self, checkpoint: str, digest: str) -> None: ...
    def save_order(self) -> SaveOrder | None: ...
    def save(
        self, order: SaveOrder, path: Path, write: Callable[[Path], object] | None, details: CheckpointDetails
    ) -> AfterSave: ...
