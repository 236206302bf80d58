"""`check`: tries the work in a clean process on the login node, before it is queued."""

import importlib
import json
import os
import sys
import types
from pathlib import Path

from notebook_slurm.config.options import Options
from notebook_slurm.payload import code_copy
from notebook_slurm.runtime.worker import failures
from notebook_slurm.store.folder import RunFolder


def main(folder: RunFolder, options: Options, report: Path) -> None:
    spec = folder.read_spec()
    os.chdir(os.path.join(spec.cwd, options.get("chdir", "")))
    code_copy.install(folder.code, spec.origins, spec.import_paths)
    sys.modules["__main__"] = types.ModuleType("__main__")
    sys.argv = spec.argv or [""]
    try:
        outcome = {"passed": importlib.import_module(spec.traits.module).check(folder, options, report.parent)}
    except (Exception, SystemExit) as error:
        failure = failures.describe(error)
        outcome = {"cause": failure.reason, "traceback": failure.traceback}
    report.write_text(json.dumps(outcome))


if __name__ == "__main__":
    main(RunFolder(Path(sys.argv[1])), json.load(sys.stdin), Path(sys.argv[2]))
