"""`doctor --json`: a report that can be pasted into a public bug report, since it names no person, place or secret."""

import dataclasses
import getpass
import json
import os
import platform
import re
import socket
import sys
from contextlib import suppress

from notebook_slurm.client.doctor import probe
from notebook_slurm.client.doctor.findings import Finding
from notebook_slurm.cluster import secrets, settings, slurm, values
from notebook_slurm.cluster.options import PARSERS, Options
from notebook_slurm.errors import NotebookSlurmError

_SLURM_SETTINGS = re.compile(
    r"^(SLURM_VERSION|ProctrackType|TaskPlugin|SelectType\w*|Preempt(Type|Mode|Parameters)|KillWait|JobRequeue"
    r"|MaxArraySize|AccountingStorage(Type|Enforce)|SchedulerType|MpiDefault) *= (.*)",
    re.MULTILINE,
)
# Options of these kinds hold an amount, and never a name.
_AMOUNTS = (values.duration, values.memory, values.gpus, values.count, values.whole_number, values.limit, values.switch)
_NAMES_SOMETHING = ("account", "qos", "reservation", "clusters", "nodelist", "exclude", "wckey", "mail_user")


def _slurm_settings(options: Options) -> dict[str, str]:
    with suppress(NotebookSlurmError):
        config = slurm.command("scontrol", "show", "config", cluster=options.get("clusters"))
        return {found[1]: found[0].partition("= ")[2] for found in _SLURM_SETTINGS.finditer(config)}
    return {}


def _node_name_patterns(options: Options) -> list[str]:
    """Return a pattern for each family of node names, which also fits a list such as gpu[01-04]."""
    with suppress(NotebookSlurmError):
        rows = slurm.table("sinfo", "-h", "-a", "-N", "-o", "%N|%n", cluster=options.get("clusters"))
        stems = {re.split(r"\d", name)[0] or name for row in rows for name in row}
        return [rf"\b{re.escape(stem)}(?:\[[\d,-]+\]|\d)[\w.-]*" for stem in stems]
    return []


def _without_private(text: str, options: Options, node_patterns: list[str]) -> str:
    hidden = [os.environ[name] for name in secrets.names_in(os.environ)]
    hidden += [str(options[name]) for name in _NAMES_SOMETHING if name in options]
    hidden += [*options.get("setup", []), getpass.getuser(), socket.gethostname(), socket.gethostname().split(".")[0]]
    text = re.sub(r"(?<=setup line )`.*` failed", "<hidden> failed", text)
    text = re.sub(r"\w+://\S+|\S+@\S+|\b\d{1,3}(\.\d{1,3}){3}\b", "<address>", text)
    # A path's last part says what is meant, and the rest says who and where the user is.
    text = re.sub(r"(?<![\w.])~?/(?:[^/\n:,;]*/)+", "<folder>/", text)
    for word in sorted(filter(None, hidden), key=len, reverse=True):
        if word != "root":  # which is also the name of an option
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(word)}(?![A-Za-z0-9])", "<hidden>", text)
    for pattern in node_patterns:
        text = re.sub(pattern, "<node>", text)
    return re.sub(r"[\w+=-]{19,}", lambda found: "<hidden>" if secrets.looks_random(found[0]) else found[0], text)


def as_json(found: list[Finding], call: Options) -> str:
    options = call
    with suppress(NotebookSlurmError):  # the findings say what is wrong with the settings
        options = settings.resolve(call)
    has_slurm = slurm.is_present()
    nodes = _node_name_patterns(options) if has_slurm else []
    is_conda = os.path.isdir(os.path.join(sys.base_prefix, "conda-meta"))
    report = {
        "passed": all(each.verdict != "FAIL" for each in found),
        "versions": probe.versions(),
        "system": {"machine": platform.machine(), "libc": " ".join(platform.libc_ver()), "conda": is_conda},
        "inside_a_job": "SLURM_JOB_ID" in os.environ,
        "slurm": _slurm_settings(options) if has_slurm else None,
        "options": {name: value if PARSERS[name] in _AMOUNTS else "<set>" for name, value in options.items()},
        "findings": [
            dataclasses.asdict(each) | {"text": _without_private(each.text, options, nodes)} for each in found
        ],
    }
    return json.dumps(report, indent=1)
