"""Tries the work in a clean process on this machine, for `check`, so that a typo does not wait in the queue."""

import json
import subprocess
import tempfile
import time
from pathlib import Path

from notebook_slurm.backends import job_script
from notebook_slurm.config import environment
from notebook_slurm.config.options import Options
from notebook_slurm.errors import RunFailed
from notebook_slurm.store.folder import RunFolder, Spec

_ENTRY_POINT = "notebook_slurm.workloads.check"


def require_pass(folder: RunFolder, spec: Spec, options: Options) -> None:
    """Run the check and print what passed, or raise RunFailed with the traceback."""
    began = time.monotonic()
    # `setup` lines and srun's plugins are meant for a node, and the job's interpreter may depend on them.
    in_job = [*job_script.task_prefix(spec, options), options.get("python", spec.python)]
    python = [spec.python] if options.keys() & {"setup", "srun_args"} else in_job
    variables = environment.for_job(spec, options) | {"CUDA_VISIBLE_DEVICES": "", "MPLBACKEND": "agg"}
    variables |= {"WANDB_MODE": "disabled"}
    with tempfile.TemporaryDirectory(dir=folder.path) as scratch:
        report = Path(scratch, "report.json")
        done = subprocess.run(
            [*python, "-P", "-X", "faulthandler", "-m", _ENTRY_POINT, folder.path, report],
            input=json.dumps(options),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env=variables,
        )
        crash = {"cause": f"its process ended with status {done.returncode}", "traceback": done.stdout[-3000:]}
        outcome = json.loads(report.read_bytes()) if report.exists() else crash
    if "passed" not in outcome:
        raise RunFailed(
            f"The check failed: {outcome['cause']}\n{outcome['traceback'].rstrip()}\n"
            "Nothing was queued. The check runs here, as one process on the CPU; leave it out if the work cannot."
        )
    print(f"Check passed in {time.monotonic() - began:.0f} s: {outcome['passed']}.")
