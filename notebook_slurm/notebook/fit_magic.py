"""`%slurm_fit`."""

from collections.abc import Mapping
from typing import Any

from notebook_slurm.client import fitting
from notebook_slurm.client.run import Run
from notebook_slurm.errors import UsageError
from notebook_slurm.notebook import panel
from notebook_slurm.notebook.words import Line
from notebook_slurm.shipping import recipe

_USAGE = "%slurm_fit model [data] [trainer] [--options]"


def _evaluate(line: Line, words: list[str]) -> list[tuple[str, Any]]:
    named = []
    for word in filter(None, (word.strip(",").removeprefix("$").removeprefix("trainer=") for word in words)):
        if "," in word and all(part.replace(".", "").isidentifier() for part in word.split(",")):
            named += [(part, line.evaluate(part)) for part in word.split(",")]
        else:
            named.append((word, line.evaluate(word)))
    return named


def _is_trainer(value: object) -> bool:
    return bool(recipe.family_of(value, "Trainer")) or (isinstance(value, Mapping) and not fitting.is_data(value))


def _only_one(line: Line, class_name: str, what: str) -> tuple[str, Any] | None:
    """The notebook's one object of that class, under the first of its names."""
    found: dict[int, tuple[str, Any]] = {}
    for name, value in line.namespace.items():
        if not name.startswith("_") and recipe.family_of(value, class_name):
            found.setdefault(id(value), (name, value))
    names = [name for name, _ in found.values()]
    if len(names) > 1:
        raise UsageError(
            f"The notebook has several {what}s: {', '.join(names)}. Name one:"
            f" %slurm_fit {' '.join([line.words[0], names[-1], *line.words[1:]])}"
        )
    return next(iter(found.values()), None)


def _described(arguments: Mapping[str, Any]) -> str:
    def short(value: object) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(short, value))}]"
        return repr(value) if isinstance(value, str | int | float | None) else type(value).__name__

    return ", ".join(f"{name}={short(value)}" for name, value in arguments.items())


def run(line: Line) -> Run | None:
    if line.answered_help():
        return None
    words, options, wait = line.parse()
    named = _evaluate(line, words)
    if not named:
        raise UsageError(f"Name the model: {_USAGE}")
    models = [value for _, value in named if recipe.family_of(value, "LightningModule")]
    model = models[0] if models else named[0][1]
    fitting.family(model)
    trainers = [(name, value) for name, value in named if _is_trainer(value)]
    data = [(name, value) for name, value in named if value is not model and not _is_trainer(value)]
    if len(models) > 1 or len(trainers) > 1:
        raise UsageError(f"Name one model and at most one Trainer: {_USAGE}")
    for name, value in data:
        fitting.require_data(value, name)

    taken = []
    if not data and not fitting.has_own_data(model) and (only := _only_one(line, "LightningDataModule", "DataModule")):
        data = [only]
        taken.append(f"{only[0]} = {type(only[1]).__name__}({_described(only[1].hparams)})")
    if not trainers and (only := _only_one(line, "Trainer", "Trainer")):
        trainers = [only]
        taken.append(f"{only[0]} = Trainer({_described(recipe.arguments_of(only[1]))})")
    trainer = trainers[0][1] if trainers else None
    submitted = fitting.fit(model, *(value for _, value in data), trainer=trainer, **options)
    if taken:
        print(f"Using the notebook's {' and '.join(taken)}.")
    return panel.present(submitted, wait) if submitted else None
