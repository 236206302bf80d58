"""Brings every rank's extra state into one checkpoint, through the CPU, and stores what they have in common once.

A state is a `torch.save` archive. It is cut into pieces at its tensors, and a piece that several ranks have, such as
a gradient that DDP has averaged, is sent by the first of them alone.
"""

import functools
import io
import itertools
import struct
import zipfile
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import xxhash

KEY = "notebook_slurm"
_VERSION = 2
_SMALLEST_PIECE = 1024
_ZIP_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the two fields that follow it
T = TypeVar("T")


@functools.lru_cache(maxsize=1)
def _cpu_group(world: dist.ProcessGroup) -> Any:
    """Return a gloo group. NCCL would put every rank's bytes on every GPU, which training may have filled."""
    return world if dist.get_backend(world) == "gloo" else dist.new_group(backend="gloo")


def gather(value: T, world_size: int) -> list[T]:
    """Return every rank's value, on every rank."""
    gathered = [value] * world_size
    if world_size > 1:
        dist.all_gather_object(gathered, value, group=_cpu_group(dist.group.WORLD))
    return gathered


def _cut_at_tensors(state: bytes) -> list[bytes]:
    cuts = [0]
    with zipfile.ZipFile(io.BytesIO(state)) as archive:
        for entry in archive.infolist():
            if entry.file_size >= _SMALLEST_PIECE:
                start = (
                    entry.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack_from(state, entry.header_offset))
                )
                cuts += [start, start + entry.file_size]
    return [state[start:end] for start, end in itertools.pairwise([*cuts, len(state)])]


def collect(state: bytes, rank: int, world_size: int, every_rank_writes: bool) -> dict[str, Any]:
    """Call on every rank. Return the checkpoint's entry under KEY, which is whole on the ranks that write it."""
    pieces = _cut_at_tensors(state) if world_size > 1 else [state]
    names = [xxhash.xxh3_128_hexdigest(piece) for piece in pieces]
    names_by_rank = gather(names, world_size)
    on_earlier_ranks = set(itertools.chain(*names_by_rank[:rank]))
    sent = [{name: piece for name, piece in zip(names, pieces, strict=True) if name not in on_earlier_ranks}]
    if every_rank_writes:
        sent = gather(sent[0], world_size)
    elif world_size > 1:
        # Rank 0 has the most, and need not send it to itself.
        others: list[dict[str, bytes]] = [{}] * world_size
        dist.gather_object(sent[0] if rank else {}, None if rank else others, group=_cpu_group(dist.group.WORLD))
        sent += others
    # As tensors of bytes, so that torch's weights_only loading takes them and imports nothing.
    stored = {
        name: torch.frombuffer(bytearray(piece), dtype=torch.uint8) for each in sent for name, piece in each.items()
    }
    return {"version": _VERSION, "ranks": names_by_rank, "pieces": stored}


def count(checkpoint: dict[str, Any]) -> int:
    """Return how many ranks saved the checkpoint."""
    return len(checkpoint[KEY]["ranks"])


def of_rank(checkpoint: dict[str, Any], rank: int) -> bytes:
    """Return a rank's state. After a resize, ranks beyond the saved ones start again from the first."""
    saved = checkpoint[KEY]
    own = saved["ranks"][rank % count(checkpoint)]
    pieces = [own] if saved["version"] == 1 else [saved["pieces"][name] for name in own]
    return b"".join(piece.cpu().numpy().tobytes() for piece in pieces)
