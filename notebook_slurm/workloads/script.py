"""`ns.script`: run a file as `python FILE ARGS` would."""

import gc
import os
import sys

from notebook_slurm.runtime.worker.link import Link


def run(link: Link) -> None:
    spec, copy = link.history.spec, link.folder.script
    sys.argv = list(spec.argv)
    original = os.path.join(spec.cwd, sys.argv[0])
    sys.path.insert(1, os.path.dirname(os.path.realpath(original)))
    main = vars(sys.modules["__main__"])
    main["__file__"] = original
    gc.enable()
    try:
        exec(compile(copy.read_bytes(), copy, "exec", dont_inherit=True), main)
    except SystemExit as exit:
        if exit.code not in (0, None):
            raise
