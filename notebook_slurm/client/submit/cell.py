"""`ns.cell`, which is what `%%slurm` calls."""

import ast
import builtins
import linecache
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from typing import Any

from notebook_slurm.client.submit import common, session_choice
from notebook_slurm.client.submit.checks import trainer_devices
from notebook_slurm.client.submit.session_choice import Placement
from notebook_slurm.client.watching.tracker import Tracker
from notebook_slurm.config import settings
from notebook_slurm.config.layout import device_count, plan
from notebook_slurm.config.options import Options, combine
from notebook_slurm.errors import UsageError, did_you_mean
from notebook_slurm.lifecycle.kinds import Kind
from notebook_slurm.payload import trainers
from notebook_slurm.payload.inspection import variables_read

_THE_JOB_HAS_ITS_OWN = ("get_ipython", "display", "exit", "quit", "open", "__builtins__", "__name__")
_ABOUT_DEVICES = ("accelerator", "devices", "num_nodes", "strategy")


def _trainers_built(tree: ast.Module, known: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield what each `Trainer(...)` says of devices, as far as that can be told without running the cell."""
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and ast.unparse(call.func).rpartition(".")[2] == "Trainer":
            said: dict[str, Any] = {}
            for keyword in call.keywords:
                try:
                    value = (
                        known[keyword.value.id]
                        if isinstance(keyword.value, ast.Name)
                        else ast.literal_eval(keyword.value)
                    )
                except (KeyError, ValueError):
                    value = "ddp" if keyword.arg == "strategy" else None
                if keyword.arg:
                    said[keyword.arg] = value
                elif isinstance(value, dict):  # Trainer(**arguments)
                    said |= value
            yield {name: said[name] for name in _ABOUT_DEVICES if said.get(name) is not None}


def _is_parallel(trainer: Mapping[str, Any]) -> bool:
    if "devices" in trainer:
        return device_count(trainer["devices"]) != 1 or trainer.get("num_nodes", 1) != 1
    return bool(trainer.get("strategy", "auto") != "auto" or trainer.get("num_nodes", 1) != 1)


def _place(call: Options, built: list[dict[str, Any]]) -> Placement:
    """A cell is one task, unless the options or its Trainer ask for more."""
    if parallel := next(filter(_is_parallel, built), None):
        options, session = session_choice.place(Kind.FIT, call, lambda: trainer_devices.reconcile(parallel, call))
        tasks = plan(options, Kind.FIT).tasks_per_node
        return Placement(combine(options, {"ntasks_per_node": tasks, "gpu_bind": None}), session)
    if built and (accelerator := built[0].get("accelerator")) in ("gpu", "cuda"):
        return session_choice.place(
            Kind.CELL, call, lambda: trainer_devices.reconcile({"accelerator": accelerator}, call)
        )
    return session_choice.place(Kind.CELL, call, lambda: settings.resolve(call))


def _parse(source: str, file_name: str) -> ast.Module:
    try:
        compile(source, file_name, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise UsageError(f"Line {error.lineno} of the cell: {error.msg}: {(error.text or '').strip()}") from None
    return ast.parse(source)


def _assigned_somewhere(tree: ast.Module) -> set[str]:
    bound = (node for node in ast.walk(tree) if not isinstance(getattr(node, "ctx", None), ast.Load))
    words = (getattr(node, field, None) for node in bound for field in ("id", "name", "asname"))
    return {word.partition(".")[0] for word in words if isinstance(word, str)}


def _require_assigned(out: list[str], tree: ast.Module, namespace: Mapping[str, Any]) -> None:
    known = _assigned_somewhere(tree)
    for name in out:
        if name not in known and name not in namespace and name not in variables_read.before_assigning(tree):
            raise UsageError(f"out names {name}, which the cell does not assign.{did_you_mean(name, known)}")


def submit_cell(
    source: str, file_name: str, namespace: dict[str, Any], out: list[str], shows_value: bool, call: Options
) -> Tracker | None:
    tree = _parse(source, file_name)
    if not tree.body:
        raise UsageError("The cell is empty.")
    _require_assigned(out, tree, namespace)
    read = variables_read.before_assigning(tree, then=out)
    variables = {name: namespace[name] for name in read if name in namespace and name not in _THE_JOB_HAS_ITS_OWN}
    # A pickled Trainer is frozen as CPU and rank 0, so the job builds its own.
    to_build = {
        name: (type(each), trainers.arguments_of(each))
        for name, each in variables.items()
        if trainers.family_of(each, "Trainer")
    }
    said = [*_trainers_built(tree, variables), *(arguments for _, arguments in to_build.values())]
    variables = {name: each for name, each in variables.items() if name not in to_build}
    has_value = isinstance(tree.body[-1], ast.Expr) and not source.rstrip().endswith(";")
    last = ast.Expression(tree.body.pop().value) if has_value else None  # type: ignore[attr-defined]
    imports: list[ast.stmt] = list(takewhile(lambda each: isinstance(each, ast.Import | ast.ImportFrom), tree.body))
    # What a magic or `import *` defines cannot be known.
    is_plain = "get_ipython" not in read and "import *" not in source
    known = {*namespace, *vars(builtins), *_THE_JOB_HAS_ITS_OWN, *_assigned_somewhere(tree), "__annotations__"}
    work = {
        "imports": compile(ast.Module(imports, []), file_name, "exec", dont_inherit=True),
        "undefined": [name for name in read if is_plain and name not in known],
        "variables": variables,
        "trainers": to_build,
        "body": compile(tree, file_name, "exec", dont_inherit=True),
        "last": last and compile(last, file_name, "eval", dont_inherit=True),
        "out": out,
        "shows_value": shows_value,
        "needs_shell": "get_ipython" in read,
        "saves": bool(said) and ".fit(" in source,
    }
    if tracker := common.pack_and_queue(Kind.CELL, "cell", work, variables | to_build, _place(call, said)):
        tracker.outputs.namespace = namespace
    return tracker


def submit_source(
    source: str, namespace: dict[str, Any] | None, out: str | Iterable[str], given: Mapping[str, object]
) -> Tracker | None:
    """Submit source that is no cell of the notebook, and so needs a file name for its tracebacks."""
    file_name = f"<cell {os.urandom(2).hex()}>"
    linecache.cache[file_name] = (len(source), None, source.splitlines(keepends=True), file_name)
    names = out.replace(",", " ").split() if isinstance(out, str) else list(out)
    namespace = vars(sys.modules["__main__"]) if namespace is None else namespace
    return submit_cell(source, file_name, namespace, names, True, common.parse_call(given))
