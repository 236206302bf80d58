"""Finds what in the user's objects cannot be pickled, and the way to it."""

from collections.abc import Mapping

from notebook_slurm.payload.inspection import parts


def _pickles(value: object, passed: frozenset[int]) -> bool:
    try:
        parts.probe(value, passed)
    except Exception:  # pickling runs the user's code, which may raise anything
        return False
    return True


def culprit(roots: Mapping[str, object]) -> str | None:
    """Return the path to the innermost part that cannot be pickled, such as `Net.training_step -> lookup -> DB`."""
    found, passed = None, frozenset[int]()
    inside = iter(roots.items())
    while True:
        failing = ((path, part) for path, part in inside if id(part) not in passed and not _pickles(part, passed))
        if (step := next(failing, None)) is None:
            return found
        found, value = step
        passed |= {id(value)}
        inside = parts.of(value, found)
