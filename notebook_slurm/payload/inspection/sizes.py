"""Says what makes a large payload large."""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

from rich.filesize import decimal

from notebook_slurm.payload.inspection import parts

WORTH_SAYING = 50_000_000
_LEAST_SHARE = 0.05
_SEARCH_SECONDS = 1  # each level down pickles the part again


def _largest(roots: Mapping[str, object], least: float) -> list[tuple[int, str]]:
    give_up = time.monotonic() + _SEARCH_SECONDS
    counted: set[int] = set()  # addresses of buffers and of objects, so that what is shared is named once

    def search(named: Iterable[tuple[str, object]], passed: frozenset[int]) -> list[tuple[int, str]]:
        found: list[tuple[int, str]] = []
        for path, value in named:
            size, buffers = 0, dict[int, int]()
            if id(value) not in passed and id(value) not in counted:
                with suppress(Exception):  # an attribute that its owner leaves out when it is pickled
                    size, buffers = parts.probe(value, passed | counted)
            size += sum(length for address, length in buffers.items() if address not in counted)
            if size < least:
                continue
            before = set(counted)
            inner = search(parts.of(value, path), passed | {id(value)}) if time.monotonic() < give_up else []
            if sum(length for length, _ in inner) < size * 0.8:  # many small parts, best named together
                counted.intersection_update(before)
                inner = [(size, path)]
            counted.update(buffers, [id(value)] * (inner == [(size, path)]))
            found += inner
        return found

    return sorted(search(roots.items(), frozenset()), reverse=True)


def describe(roots: Mapping[str, object], total: int) -> str:
    named = ", ".join(f"{path} ({decimal(size)})" for size, path in _largest(roots, total * _LEAST_SHARE)[:5])
    return f"Shipping {decimal(total)}: {named}".removesuffix(": ") + "."
