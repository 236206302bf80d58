"""Options as words on a line, spelt as sbatch spells them."""

import re
from collections import deque
from collections.abc import Callable, Iterable

from notebook_slurm.config import options, values
from notebook_slurm.config.options import Options, flag
from notebook_slurm.errors import UsageError

_DASHES = ("\N{EN DASH}", "\N{EM DASH}")


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word.lstrip("-")[:1].isalpha()


def _name_and_value(word: str) -> tuple[str, str | None]:
    if word.startswith("--"):
        name, equals, value = word[2:].partition("=")
        return name.replace("-", "_"), value if equals else None
    if (name := word[1:].partition("=")[0].replace("-", "_")) in options.PARSERS:
        raise UsageError(f"{word} needs two hyphens: {flag(name)}.")
    if word[1] not in options.SHORT:
        raise UsageError(f"Unknown option {word[:2]}. Short options are sbatch's, such as -p, -N, -c and -t.")
    return options.SHORT[word[1]], word[2:].removeprefix("=") or None


def parse(
    words: Iterable[str],
    *,
    switches: Iterable[str] = (),
    own: Iterable[str] = (),
    expand: Callable[[str, str], object] = lambda name, value: value,
    options_first: bool = False,
) -> tuple[list[str], Options, set[str]]:
    """The other words, the options, and which of the caller's own `switches` were given.

    The caller's `own` options take a value, which is returned among the others unchecked.
    With `options_first`, everything from the first other word on is left as it is.
    """
    waiting = deque(words)
    others: list[str] = []
    given: dict[str, object] = {}
    setup: list[str] = []
    switched: set[str] = set()
    while waiting:
        word = waiting.popleft()
        if word.startswith(_DASHES) and not (options_first and others):
            raise UsageError(f"{word} starts with a dash, as pasted text may; type two hyphens: --{word[1:]}.")
        if not _is_flag(word) or (options_first and others):
            others.append(word)
            continue
        name, value = ("help", None) if word == "-h" else _name_and_value(word)
        if name in switches:
            if value is not None:
                raise UsageError(f"{flag(name)} takes no value.")
            switched.add(name)
            continue
        parser = None if name in own else options.PARSERS[options.known(name, spell=flag, also=own)]
        if value is None and parser in (values.switch, values.switch_or_text):
            given[name] = waiting.popleft() if waiting and waiting[0].lower() in ("true", "false") else True
            continue
        if value is None and (not waiting or (_is_flag(waiting[0]) and parser is not values.words)):
            raise UsageError(f"{flag(name)} needs a value.")
        earlier = given.get(name, "")
        given[name] = expand(name, waiting.popleft() if value is None else value)
        if parser is values.memory and waiting and re.fullmatch(r"[KMGT]i?B", waiting[0]):
            given[name] = f"{given[name]}{waiting.popleft()}"
        if parser is values.words:  # it may be repeated
            given[name] = f"{earlier} {options.parse({name: given[name]}, spell=flag)[name]}".strip()
        if name == "setup":
            setup += options.parse({name: given[name]}, spell=flag)[name] or []
            given[name] = setup
    unchecked = {name: given.pop(name) for name in own if name in given}
    return others, options.parse(given, spell=flag) | unchecked, switched
