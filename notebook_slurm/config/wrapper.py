"""Fills in the variables of the `wrapper` option: ordinary ones at submission, and secret ones in the task."""

import os
import re
import shlex
from collections.abc import Collection

from notebook_slurm.config import secrets
from notebook_slurm.config.options import Options

_VARIABLE = re.compile(r"\$(\w+|\{\w+\})")


def _is_secret_here(name: str) -> bool:
    return name in os.environ and secrets.is_secret(name, os.environ[name])


def with_ordinary_variables(wrapper: str) -> str:
    """Fill in `~` and the variables that may be written to the run's files."""

    def fill(reference: re.Match[str]) -> str:
        name = reference[1].strip("{}")
        return reference[0] if _is_secret_here(name) else os.environ.get(name, reference[0])

    return shlex.join(os.path.expanduser(_VARIABLE.sub(fill, word)) for word in shlex.split(wrapper))


def secrets_used(options: Options, withheld: Collection[str]) -> list[str]:
    """Return the secret variables that the wrapper names. `withheld` are those known from the run's submission."""
    names = (reference.strip("{}") for reference in _VARIABLE.findall(options.get("wrapper", "")))
    return [name for name in names if name in withheld or _is_secret_here(name)]


def as_shell_code(options: Options, withheld: Collection[str]) -> str:
    """Return the wrapper's words for bash, in which nothing but its secret variables is expanded."""
    names = secrets_used(options, withheld)

    def quote(word: str) -> str:
        pieces = re.split(r"(\$\w+|\$\{\w+\})", word)
        return "".join(
            f'"{piece}"' if piece.startswith("$") and piece.strip("${}") in names else shlex.quote(piece)
            for piece in pieces
            if piece
        )

    return " ".join(map(quote, shlex.split(options.get("wrapper", ""))))
