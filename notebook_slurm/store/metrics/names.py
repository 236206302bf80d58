"""The limits on metrics' names, which bound the memory that the leader needs for them."""

from collections.abc import Collection

from notebook_slurm.errors import UsageError

MOST_NAMES = 10_000
LONGEST_NAME_BYTES = 256


class Names:
    """The names that one attempt has logged."""

    def __init__(self) -> None:
        self._known: set[str] = set()

    def admit(self, names: Collection[str]) -> None:
        """Take in all of these names, or raise UsageError and take in none."""
        if self._known.issuperset(names):
            return
        new = [name for name in names if name not in self._known]
        for name in new:
            _check(name)
        room = MOST_NAMES - len(self._known)
        if len(new) > room:
            raise UsageError(
                f"A job can log at most {MOST_NAMES:,} different metrics, and {new[room]!r:.60} would be one more."
                " Log fewer, and keep whatever changes, such as the step, out of their names."
            )
        self._known.update(new)


def _check(name: str) -> None:
    try:
        size = len(name.encode())
    except UnicodeEncodeError:
        raise UsageError(f"A metric's name must be valid Unicode, and {name!r:.60} is not.") from None
    if size > LONGEST_NAME_BYTES:
        raise UsageError(
            f"A metric's name can be at most {LONGEST_NAME_BYTES} bytes long in UTF-8,"
            f" and the one that begins {name[:40]!r} has {size:,}."
        )
