"""Parses a magic's line, on which Python expressions and options stand side by side."""

import inspect
import os
import re
from collections.abc import Iterator
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from notebook_slurm.config import flags
from notebook_slurm.config.options import Options
from notebook_slurm.errors import NotebookSlurmError, UsageError, did_you_mean

_PIECE = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|.""", re.DOTALL)
_REFERENCE = re.compile(
    r"\$(?P<brace>\{)?(?P<name>[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*)(?(brace)\})|(?<!\$)\{(?P<expression>[^{}]+)\}"
)
# In these a name that the notebook lacks is an environment variable, which is read later.
_TAKE_VARIABLES = ("setup", "root", "python", "wrapper", "chdir")


def split(line: str) -> Iterator[str]:
    """Yield the line's words, splitting at white space outside quotes and brackets, and stopping at a comment."""
    word, depth = "", 0
    for piece in _PIECE.findall(line):
        if piece in ("'", '"'):
            raise UsageError(f"A quote ({piece}) is not closed in: {line}")
        if piece == "#" and not word:
            break
        if piece in ("(", "[", "{"):
            depth += 1
        elif piece in (")", "]", "}"):
            depth -= 1
        if not piece.isspace() or depth > 0:
            word += piece
        elif word:
            yield word
            word = ""
    if word:
        yield word


def _is_shell_variable(name: str, reference: re.Match[str]) -> bool:
    """Return whether `$name` in a setup line is the shell's, though the notebook has that name too.

    `$PATH` is the shell's, even if the notebook calls its data folder PATH. `{PATH}` is always the notebook's.
    """
    set_before = re.search(rf"\bfor {name} in\b|\b{name}=.*(;|&&)", reference.string[: reference.start()])
    return name in os.environ or name.startswith("SLURM_") or bool(set_before)


class Line:
    """The words of a magic's line, and the notebook's variables that they may name."""

    def __init__(self, shell: InteractiveShell, text: str, local: dict[str, Any] | None, help: str | None) -> None:
        self.words = list(split(text))
        self.namespace: dict[str, Any] = shell.user_ns | (local or {})
        self._help = inspect.cleandoc(help or "")

    def answered_help(self) -> bool:
        """Print the magic's help if the line asks for it, and return whether it did."""
        if asked := bool({"-h", "--help"} & set(self.words)):
            print(self._help)
        return asked

    def parse(self, words: list[str] | None = None, own: tuple[str, ...] = ()) -> tuple[list[str], Options, bool]:
        """Return the arguments, the options, and whether `--wait` was given. `own` names the magic's own options."""
        given = self.words if words is None else words
        arguments, options, switches = flags.parse(given, switches=["wait"], own=own, expand=self.expand)
        return arguments, options, "wait" in switches

    def evaluate(self, expression: str) -> Any:
        """Return the value of a Python expression, or raise a UsageError of one line."""
        try:
            return eval(expression, self.namespace)
        except NameError as error:
            names = [name for name in self.namespace if not name.startswith("_")]
            hint = did_you_mean(error.name or "", names) or " Run the cell that defines it first."
            raise UsageError(f"{error.name} is not defined.{hint}") from None
        except SyntaxError:
            name, equals, value = expression.partition("=")
            hint = f" Write options as --{name.replace('_', '-')} {value}." if equals and name.isidentifier() else ""
            raise UsageError(f"{expression} is not a Python expression.{hint}") from None
        except NotebookSlurmError:
            raise
        except Exception as error:
            raise UsageError(f"{expression} raised {type(error).__name__}: {error}") from None

    def expand(self, option: str, value: str) -> object:
        """Return an option's value without its quotes, and with `$name` and `{expression}` filled in.

        Nothing is filled in between single quotes. A value that is one reference and nothing else gives the object
        itself.
        """

        def is_unknown(match: re.Match[str]) -> bool:
            name = (match["name"] or "").partition(".")[0]
            return bool(name) and (
                name not in self.namespace or (option == "setup" and _is_shell_variable(name, match))
            )

        def fill(match: re.Match[str]) -> str:
            if option in _TAKE_VARIABLES and is_unknown(match):
                return match[0]
            return str(self.evaluate(match["name"] or match["expression"]))

        value = value.removesuffix(",")  # as between the arguments of a call
        if option == "after" and all(name.strip() in self.namespace for name in value.split(",")):
            found = [self.namespace[name.strip()] for name in value.split(",")]
            return [run for each in found for run in (each if isinstance(each, list | tuple) else [each])]
        if option in ("scheduler", "search", "stop") and ("(" in value or ":" in value):
            return self.evaluate(value)
        whole = _REFERENCE.fullmatch(value)
        if whole and not is_unknown(whole):
            return self.evaluate(whole["name"] or whole["expression"])
        parts = re.findall(r"""'([^']*)'|"((?:\\.|[^"\\])*)"|((?:\{[^{}]*\}|[^'"])+)""", value)
        return "".join(
            literal + _REFERENCE.sub(fill, quoted.replace('\\"', '"') + bare) for literal, quoted, bare in parts
        )
