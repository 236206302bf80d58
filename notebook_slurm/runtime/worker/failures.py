"""Turns an exception in the work into what the user is shown."""

import re
import traceback

from notebook_slurm.lifecycle.messages import Failure
from notebook_slurm.runtime.frames import without_ours

_LONGEST_REASON = 500
_LONGEST_TRACEBACK = 1 << 18  # in characters; the middle of a longer one is left out


class ExplainedFailure(Exception):
    """The work has failed, and the reason is known already, as when it comes from another process."""

    def __init__(self, reason: str, its_traceback: str = "") -> None:
        super().__init__(reason, its_traceback)


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_TRACEBACK:
        return text
    half = _LONGEST_TRACEBACK // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters are left out]\n{text[-half:]}"


def describe(error: BaseException) -> Failure:
    if isinstance(error, ExplainedFailure):
        return Failure(_shortened(error.args[0]), _shortened(error.args[1]))
    described = traceback.TracebackException.from_exception(error)
    described.stack = traceback.StackSummary.from_list(without_ours(list(described.stack)))
    # A line that ends in a colon is only a heading.
    reason = re.sub(r":\s*\n\s*", ": ", f"{type(error).__name__}: {described}".removesuffix(": ")).splitlines()[0]
    if isinstance(error, SystemExit):
        reason = f"sys.exit({'' if error.code is None else repr(error.code)}) was called"
    return Failure(
        reason[:_LONGEST_REASON], _shortened("".join(described.format())), is_error=isinstance(error, Exception)
    )
