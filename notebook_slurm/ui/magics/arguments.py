"""Tells a magic's arguments apart by type, and takes those that are left out from the notebook."""

import re
from collections.abc import Mapping
from typing import Any

from notebook_slurm.client.submit import fit
from notebook_slurm.errors import UsageError
from notebook_slurm.payload import trainers
from notebook_slurm.ui.magics.parse_line import Line

_KEYWORD = re.compile(r"^(\$|(model|trainer|datamodule|data|space|train_dataloaders)=)")
Named = list[tuple[str, Any]]


def evaluate(line: Line, words: list[str]) -> Named:
    """Return each word with its value. Commas and keywords such as `model=`, as in a call, are allowed."""
    named = []
    for word in filter(None, (_KEYWORD.sub("", word.strip(",")) for word in words)):
        if "," in word and all(part.replace(".", "").isidentifier() for part in word.split(",")):
            named += [(part, line.evaluate(part)) for part in word.split(",")]
        else:
            named.append((word, line.evaluate(word)))
    return named


def _is_trainer(value: object) -> bool:
    return bool(trainers.family_of(value, "Trainer")) or (isinstance(value, Mapping) and not fit.is_data(value))


def _only_one(line: Line, class_name: str, what: str) -> tuple[str, Any] | None:
    """Return the first name and the value of the notebook's only object of that class, or None if it has none."""
    found: dict[int, tuple[str, Any]] = {}
    for name, value in line.namespace.items():
        if not name.startswith("_") and trainers.family_of(value, class_name):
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
    """Return the data, the Trainer or None, and a sentence on what was taken from the notebook, if anything was."""
    given_trainers = [(name, value) for name, value in named if _is_trainer(value)]
    if len(given_trainers) > 1:
        raise UsageError(f"{given_trainers[0][0]} and {given_trainers[1][0]} are both Trainers; name one.")
    trainer = given_trainers[0][1] if given_trainers else None
    data = []
    for name, value in named:
        if not _is_trainer(value):
            fit.require_data(value, name)
            data.append(value)

    taken = []
    if not data and not has_own_data and (found := _only_one(line, "LightningDataModule", "DataModule")):
        name, datamodule = found
        data.append(datamodule)
        taken.append(f"{name} = {type(datamodule).__name__}({_described(datamodule.hparams)})")
    if trainer is None and (found := _only_one(line, "Trainer", "Trainer")):
        name, trainer = found
        taken.append(f"{name} = Trainer({_described(trainers.arguments_of(trainer))})")
    sentence = f"Using the notebook's {' and '.join(taken)}." if taken else ""
    return data, trainer, sentence
