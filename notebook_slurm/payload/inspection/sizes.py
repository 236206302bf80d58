"""Says what makes a large payload large."""

import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from rich.filesize import decimal

from notebook_slurm.payload.inspection import parts

WORTH_SAYING = 50_000_000
_LEAST_SHARE = 0.05
_SEARCH_SECONDS = 1  # each level down pickles the part again
_LEAST_SHARE_IN_PARTS = 0.8  # with less in its large parts, an object is named as a whole
_MOST_NAMED = 5


class _Part(NamedTuple):
    size: int
    path: str


def _largest(roots: Mapping[str, object], least: float) -> list[_Part]:
    """Return the innermost parts that take at least `least` bytes, the largest first."""
    give_up = time.monotonic() + _SEARCH_SECONDS
    counted: set[int] = set()  # addresses of buffers and of objects, so that what is shared is named once

    def search(named: Iterable[tuple[str, object]], passed: frozenset[int]) -> list[_Part]:
        found: list[_Part] = []
        for path, value in named:
            if id(value) in passed or id(value) in counted:
                continue
            try:
                size, buffers = parts.probe(value, passed | counted)
            except Exception:  # the whole was pickled, so this is an attribute that its owner leaves out
                continue
            size += sum(length for address, length in buffers.items() if address not in counted)
            if size < least:
                continue
            before = set(counted)
            inner = search(parts.of(value, path), passed | {id(value)}) if time.monotonic() < give_up else []
            if sum(part.size for part in inner) < size * _LEAST_SHARE_IN_PARTS:
                counted.intersection_update(before)
                inner = [_Part(size, path)]
            if inner == [_Part(size, path)]:
                counted.add(id(value))
            counted.update(buffers)
            found += inner
        return found

    return sorted(search(roots.items(), frozenset()), reverse=True)


def describe(roots: Mapping[str, object], total: int) -> str:
    """Return a sentence that gives the payload's size and names its largest parts."""
    largest = _largest(roots, total * _LEAST_SHARE)[:_MOST_NAMED]
    if not largest:
        return f"Shipping {decimal(total)}."
    named = ", ".join(f"{part.path} ({decimal(part.size)})" for part in largest)
    return f"Shipping {decimal(total)}: {named}."
