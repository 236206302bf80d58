"""`ns.script`: run a file as `python FILE ARGS` would."""

import ast
import gc
import os
import sys
from itertools import takewhile
from pathlib import Path

from notebook_slurm.config.options import Options
from notebook_slurm.runtime.worker.link import Link
from notebook_slurm.store.files.patience import SERVER_FAULTS, patiently
from notebook_slurm.store.folder import RunFolder


def run(link: Link) -> None:
    spec, copy = link.history.spec, link.folder.script
    sys.argv = list(spec.argv)
    original = os.path.join(spec.cwd, sys.argv[0])
    sys.path.insert(1, os.path.dirname(os.path.realpath(original)))
    main = vars(sys.modules["__main__"])
    main["__file__"] = original
    gc.enable()
    source = patiently(copy.read_bytes, only=SERVER_FAULTS)
    try:
        exec(compile(source, copy, "exec", dont_inherit=True), main)
    except SystemExit as exit:
        if exit.code not in (0, None):
            raise


def check(folder: RunFolder, options: Options, scratch: Path) -> str:
    spec = folder.read_spec()
    sys.path.insert(1, os.path.dirname(os.path.realpath(os.path.join(spec.cwd, spec.argv[0]))))
    tree = ast.parse(folder.script.read_bytes())
    statements = tree.body[ast.get_docstring(tree) is not None :]
    # Later imports may depend on what the script does before them.
    tree.body = list(takewhile(lambda each: isinstance(each, ast.Import | ast.ImportFrom), statements))
    exec(compile(tree, folder.script, "exec", dont_inherit=True), {})
    return "the script's opening imports work; the rest was not run"
