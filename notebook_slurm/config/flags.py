"""Parses options from a command line or a magic's line, where they are spelt as sbatch spells them."""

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
    """Split `--name=value` or `-Nvalue` into the option's name and its value, which is None if absent."""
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
    """Return the words that are not options, the options, and which of the caller's `switches` were given.

    `own` names options that only the caller knows. They take a value, which is returned among the options, unchecked.
    `expand` gets each option's name and its value as typed, and returns the value to use. With `options_first`,
    everything from the first word that is not an option is left as it is, as a script's arguments must be.
    """
    remaining = deque(words)
    others: list[str] = []
    given: dict[str, object] = {}
    setup: list[str] = []
    given_switches: set[str] = set()
    while remaining:
        word = remaining.popleft()
        if word.startswith(_DASHES) and not (options_first and others):
            raise UsageError(f"{word} starts with a dash, as pasted text may; type two hyphens: --{word[1:]}.")
        if not _is_flag(word) or (options_first and others):
            others.append(word)
            continue
        name, value = ("help", None) if word == "-h" else _name_and_value(word)
        if name in switches:
            if value is not None:
                raise UsageError(f"{flag(name)} takes no value.")
            given_switches.add(name)
            continue
        parser = None if name in own else options.PARSERS[options.known(name, spell=flag, also=own)]
        if value is None and parser in (values.switch, values.switch_or_text):
            has_value = remaining and remaining[0].lower() in ("true", "false")
            given[name] = remaining.popleft() if has_value else True
            continue
        if value is None:
            # The value of sbatch_args or srun_args looks like a flag itself.
            if not remaining or (_is_flag(remaining[0]) and parser is not values.words):
                raise UsageError(f"{flag(name)} needs a value.")
            value = remaining.popleft()
        earlier = given.get(name, "")
        given[name] = expand(name, value)
        if parser is values.memory and remaining and re.fullmatch(r"[KMGT]i?B", remaining[0]):
            given[name] = f"{given[name]}{remaining.popleft()}"  # it was typed as "32 GB"
        if parser is values.words:  # repeating one of these adds to it
            given[name] = f"{earlier} {options.parse({name: given[name]}, spell=flag)[name]}".strip()
        if name == "setup":  # each repetition adds lines
            setup += options.parse({name: given[name]}, spell=flag)[name] or []
            given[name] = setup
    unchecked = {name: given.pop(name) for name in own if name in given}
    return others, options.parse(given, spell=flag) | unchecked, given_switches
