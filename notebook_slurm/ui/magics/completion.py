"""Completes flags, partitions, profiles and run ids when Tab is pressed on the line of one of our magics."""

import functools
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from IPython.core.completer import CompletionContext, SimpleCompletion, SimpleMatcherResult, context_matcher
from IPython.core.interactiveshell import InteractiveShell

from notebook_slurm.errors import NotebookSlurmError

_LINE = re.compile(r"\s*(?:[\w.,\s]+=\s*)?(?P<percents>%%?)(?P<magic>slurm(?:_\w+)?)(?P<rest>\s.*)")
_TAKE_NO_OPTIONS = ("slurm_attach", "slurm_panel")
_SINFO_TIMEOUT_SECONDS = 2


@functools.cache
def _partitions() -> list[str]:
    from notebook_slurm.backends.slurm_tools import commands

    return commands.command("sinfo", "-h", "-o", "%R", patience=_SINFO_TIMEOUT_SECONDS).split()


def _run_ids() -> list[str]:
    from notebook_slurm.config import settings
    from notebook_slurm.store import index

    return [folder.id for folder in index.folders(settings.default_root())]


def _profiles() -> list[str]:
    from notebook_slurm.config import settings

    return settings.profile_names()


_VALUES: dict[str, Callable[[], list[str]]] = {"partition": _partitions, "after": _run_ids, "profile": _profiles}


def _candidates(magic: str, help: str, words: list[str]) -> Iterable[str]:
    """Return what the last of the words could be, given the magic and the word before it."""
    from notebook_slurm.config import options

    *_, before, word = "", *words
    typed, equals, _ = word.partition("=")
    if equals or (before.startswith("-") and "=" not in before and not word.startswith("-")):
        name = (typed if equals else before).lstrip("-").replace("-", "_")
        if values := _VALUES.get(options.SHORT.get(name, name)):
            return values()
    if equals:
        return []
    if word.startswith("-"):
        # A magic's own flags are those that its help names.
        own = ["--help", *re.findall(r"--[a-z][a-z-]*", help)]
        return own if magic in _TAKE_NO_OPTIONS else [*own, *map(options.flag, options.PARSERS)]
    if magic == "slurm_config":
        return [f"{name}=" for name in options.PARSERS]
    if magic == "slurm_session" and len(words) == 1:
        return ["start", "status", "stop", "use"]
    return _run_ids() if magic in ("slurm_attach", "slurm_session") else []


def install(shell: InteractiveShell) -> None:
    @context_matcher(identifier=__name__)  # type: ignore[untyped-decorator]
    def complete(context: CompletionContext) -> SimpleMatcherResult:
        found: list[str] = []
        line = _LINE.fullmatch(context.text_until_cursor)
        if line and (magic := shell.find_magic(line["magic"], "cell" if line["percents"] == "%%" else "line")):
            # Tab has nowhere to show an error. A silent Slurm or a bad settings file is reported when the cell runs.
            with suppress(NotebookSlurmError, OSError):
                candidates = _candidates(line["magic"], magic.__doc__ or "", re.split(r"\s+", line["rest"])[1:])
                found = sorted({each for each in candidates if each.startswith(context.token)})
            if not found:  # IPython completes none of the notebook's names on a magic's line
                names = shell.user_ns.keys() - shell.user_ns_hidden.keys()
                matching = sorted(name for name in names if name.startswith(context.token) and name[0] != "_")
                return {"completions": [SimpleCompletion(name, type="variable") for name in matching]}
        return {"completions": [SimpleCompletion(each, type="param") for each in found], "suppress": bool(found)}

    matchers: list[Any] = shell.Completer.custom_matchers
    matchers[:] = [each for each in matchers if getattr(each, "__module__", "") != __name__] + [complete]
