"""`doctor --json`: a report that can be pasted into a public bug report.

A finding's text may quote a log or Slurm, and no filter can find every name or secret in that. So the report copies no
text. It names only those phrases of a fixed list that the text contains.
"""

import builtins
import errno
import json
import os
import platform
import re
import sys
from contextlib import suppress

from notebook_slurm.backends.slurm_tools import commands
from notebook_slurm.client.doctor import probe
from notebook_slurm.client.doctor.findings import Finding, has_failure
from notebook_slurm.config import settings, values
from notebook_slurm.config.options import PARSERS, Options
from notebook_slurm.errors import NotebookSlurmError

_SLURM_SETTINGS = re.compile(
    r"^(SLURM_VERSION|ProctrackType|TaskPlugin|SelectType\w*|Preempt(Type|Mode|Parameters)|KillWait|JobRequeue"
    r"|MaxArraySize|AccountingStorage(Type|Enforce)|SchedulerType|MpiDefault) *= (.*)",
    re.MULTILINE,
)
# Options of these kinds hold an amount, and never a name.
_AMOUNTS = (values.duration, values.memory, values.gpus, values.count, values.whole_number, values.limit, values.switch)
_PHRASES = (
    *("Unknown option", "Unknown profile", "not valid TOML", "no working sbatch", "not a folder that you can write to"),
    *("Slurm refused the job", "Slurm did not take the job", "invalid partition", "Invalid account", "Invalid qos"),
    *("no more jobs in the queue", "unrecognized option", "did not answer", "the node cannot write"),
    *("ended before the work began", "the setup line", "command not found", "its job died", "killed without a word"),
    *("never started", "out of memory", "has IPv4 addresses only on", "Install the same versions"),
    *("could take a lock", "cannot take a lock", "as a new job", "after a requeue", "not tried", "gloo", "nccl"),
    *("resumed exactly", "not exactly", "did not resume", "differs by", "did not finish"),
    *("DistNetworkError", "DistBackendError", "DistStoreError", "MisconfigurationException"),
    *(f"the run is {state}" for state in ("pending", "running", "requeuing", "paused", "failed", "cancelled")),
    *(name for name in vars(builtins) if name.endswith("Error")),
    *map(os.strerror, errno.errorcode),
)


def _slurm_settings(options: Options) -> dict[str, str] | None:
    try:
        config = commands.command("scontrol", "show", "config", cluster=options.get("clusters"))
    except NotebookSlurmError:  # the report then has null here, and still holds the findings
        return None
    return {found[1]: found[0].partition("= ")[2] for found in _SLURM_SETTINGS.finditer(config)}


def _without_text(finding: Finding) -> dict[str, object]:
    mentions = [phrase for phrase in _PHRASES if phrase in finding.text]
    return {"verdict": finding.result.value, "subject": finding.subject, "mentions": mentions}


def as_json(found: list[Finding], call: Options) -> str:
    """Return the report, which holds no name, path or text of the user's."""
    options = call
    with suppress(NotebookSlurmError):  # the findings say that something is wrong with the settings
        options = settings.resolve(call)
    is_conda = os.path.isdir(os.path.join(sys.base_prefix, "conda-meta"))
    report = {
        "passed": not has_failure(found),
        "versions": probe.versions(),
        "system": {"machine": platform.machine(), "libc": " ".join(platform.libc_ver()), "conda": is_conda},
        "inside_a_job": "SLURM_JOB_ID" in os.environ,
        "slurm": _slurm_settings(options) if commands.is_present() else None,
        "options": {name: value if PARSERS[name] in _AMOUNTS else "<set>" for name, value in options.items()},
        "findings": list(map(_without_text, found)),
    }
    return json.dumps(report, indent=1)
