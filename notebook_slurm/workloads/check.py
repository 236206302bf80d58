"""`check`: tries the work in a clean process on the login node, before it is queued."""

import ast
import importlib
import json
import os
import sys
import types
from itertools import takewhile
from pathlib import Path
from typing import Any

from notebook_slurm.payload import code_copy, trainers
from notebook_slurm.runtime.worker import main as worker
from notebook_slurm.runtime.worker.unpack import unpack
from notebook_slurm.store.folder import RunFolder, Spec


def _script(folder: RunFolder, spec: Spec) -> str:
    sys.path.insert(1, os.path.dirname(os.path.realpath(os.path.join(spec.cwd, spec.argv[0]))))
    tree = ast.parse(folder.script.read_bytes())
    statements = tree.body[ast.get_docstring(tree) is not None :]
    # Later imports may depend on what the script does before them.
    tree.body = list(takewhile(lambda each: isinstance(each, ast.Import | ast.ImportFrom), statements))
    exec(compile(tree, folder.script, "exec", dont_inherit=True), {})
    return "the script's opening imports work; the rest was not run"


def _try(folder: RunFolder, spec: Spec, options: dict[str, Any], scratch: Path) -> str:
    if spec.kind == "script":
        return _script(folder, spec)
    if spec.kind == "tune":
        importlib.import_module("notebook_slurm.frameworks.ray.private").keep_parameters_at_hand()
    work = unpack(folder).work
    if spec.kind == "cell":
        exec(work["imports"], {})
        for name in work["undefined"]:
            raise NameError(f"name {name!r} is not defined")
        return "the cell's variables load, and its imports work; it was not run"
    if spec.kind != "fit" and work.get("form") != "module":
        return "the work loads in a clean process; it was not called"
    from notebook_slurm.frameworks.lightning import check

    if spec.kind == "tune":
        from ray.tune.search.variant_generator import generate_variants

        work["model"] = trainers.build_model(work["trainable"], next(generate_variants(work["space"]))[1])
    return check.run(work, options, scratch)


def main(folder: RunFolder, options: dict[str, Any], report: Path) -> None:
    spec = folder.read_spec()
    os.chdir(os.path.join(spec.cwd, options.get("chdir", "")))
    code_copy.install(folder.code, spec.origins, spec.import_paths)
    sys.modules["__main__"] = types.ModuleType("__main__")
    sys.argv = spec.argv or [""]
    try:
        outcome = {"passed": _try(folder, spec, options, report.parent)}
    except (Exception, SystemExit) as error:
        outcome = worker.describe(error)
    report.write_text(json.dumps(outcome))


if __name__ == "__main__":
    main(RunFolder(Path(sys.argv[1])), json.load(sys.stdin), Path(sys.argv[2]))
