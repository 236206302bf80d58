"""A magic's arguments, told apart by type, and those that the notebook supplies when they are left out."""

import re
from collections.abc import Mapping
from typing import Any

from notebook_slurm.client.submit import fit
from notebook_slurm.errors import UsageError
from notebook_slurm.payload import trainers as recipe
from notebook_slurm.ui.magics.parse_line import Line

_KEYWORD = re.compile(r"^(\$|(model|trainer|datamodule|data|space|train_dataloaders)=)")
Named = list[tuple[str, Any]]


def evaluate(line: Line, words: list[str]) -> Named:
    named = []
    for word in filter(None, (_KEYWORD.sub("", word.strip(",")) for word in words)):
        if "," in word and all(part.replace(".", "").isidentifier() for part in word.split(",")):
            named += [(part, line.evaluate(part)) for part in word.split(",")]
        else:
            named.append((word, line.evaluate(word)))
    return named


def _is_trainer(value: object) -> bool:
    return bool(recipe.family_of(value, "Trainer")) or (isinstance(value, Mapping) and not fit.is_data(value))


def _only_one(line: Line, class_name: str, what: str) -> tuple[str, Any] | None:
    """The notebook's one object of that class, under the first of its names."""
    found: dict[int, tuple[str, Any]] = {}
    for name, value in line.namespace.items():
        if not name.startswith("_") and recipe.family_of(value, class_name):
            found.setdefault(id(value), (name, value))
    names = [name for name, _ in found.values()]
    if len(names) > 1:
        raise UsageError(f"The notebook has several {what}s: {', '.join(names)}. Add the name of one to the line.")
    return next(iter(found.values()), None)


def _described(arguments: Mapping[str, Any]) -> str:
    def short(value: object) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(short, value))}]"
        return repr(value) if isinstance(value, str | int | float | None) else type(value).__name__

    return ", ".join(f"{name}={short(value)}" for name, value in arguments.items())


def data_and_trainer(line: Line, named: Named, has_own_data: bool) -> tuple[list[Any], Any, str]:
    """Also returns a sentence on what was taken from the notebook, if anything was."""
    trainers = [(name, value) for name, value in named if _is_trainer(value)]
    data = [(name, value) for name, value in named if not _is_trainer(value)]
    if len(trainers) > 1:
        raise UsageError(f"{trainers[0][0]} and {trainers[1][0]} are both Trainers; name one.")
    for name, value in data:
        fit.require_data(value, name)
    taken = []
    if not data and not has_own_data and (only := _only_one(line, "LightningDataModule", "DataModule")):
        data = [only]
        taken.append(f"{only[0]} = {type(only[1]).__name__}({_described(only[1].hparams)})")
    if not trainers and (only := _only_one(line, "Trainer", "Trainer")):
        trainers = [only]
        taken.append(f"{only[0]} = Trainer({_described(recipe.arguments_of(only[1]))})")
    sentence = f"Using the notebook's {' and '.join(taken)}." if taken else ""
    return [value for _, value in data], trainers[0][1] if trainers else None, sentence
