"""`nbslurm doctor`: prints each finding as it is made."""

import contextlib
import sys

from notebook_slurm.client.doctor import examination, report
from notebook_slurm.client.doctor.findings import has_failure
from notebook_slurm.config.options import Options


def main(options: Options, as_json: bool) -> int:
    """Run the checks and return the exit status, which is 1 if any of them failed."""
    found = []
    # With --json the lines only show the progress, so they go to stderr and leave stdout to the report.
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        for finding in examination.examine(options):
            print(f"{finding.result:<5} {finding.subject:<14} {finding.text}", flush=True)
            found.append(finding)
    if as_json:
        print(report.as_json(found, options))
    return 1 if has_failure(found) else 0
