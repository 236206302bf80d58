"""The errors that users see."""

import sys
from collections.abc import Iterable


class NotebookSlurmError(Exception):
    """Any error of this package. The user can put it right, so a notebook shows the message and no traceback."""

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]


class UsageError(NotebookSlurmError, ValueError):
    """The call, a setting or the run's state does not allow what was asked."""


class SlurmError(NotebookSlurmError):
    """Slurm refused a command or did not answer.

    `is_temporary` is True if it did not answer, so that the same call may work later.
    """

    def __init__(self, message: str, is_temporary: bool = False) -> None:
        super().__init__(message)
        self.is_temporary = is_temporary


class RunFailed(NotebookSlurmError):
    """There is no result: the run has failed, is paused or was cancelled, or its check failed before it was queued.

    The message holds the cause, and the work's traceback if there is one.
    """


def warn(text: str) -> None:
    """Tell the user of something in a call that goes ahead. It goes to stderr, so a script's output stays clean."""
    print(text, file=sys.stderr)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence, with its leading space, that names the nearest known word, or "" if none is near."""
    import difflib

    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
