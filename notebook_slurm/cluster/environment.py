"""The environment that a job gets, and the part of it that may be written down."""

import hashlib
import os
import re
from collections.abc import Mapping

from notebook_slurm.cluster.options import Options
from notebook_slurm.store.folder import Spec

# They describe the kernel, its server, or the job that the kernel runs in.
_NEVER = re.compile(
    r"""(SLURM(?!_CONF$|_CONF_SERVER$)D?|SRUN|SALLOC|PMIX?|SUBMITIT|NBSLURM|TORCHELASTIC|JUPYTERHUB|JPY)_.*
    |JUPYTER_.*(TOKEN|SECRET|PASSWORD).*|CONFIGPROXY_AUTH_TOKEN|WANDB_(_)?SERVICE|PYDEVD_.*
    |(LOCAL_|GROUP_|NODE_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)
    |FORCE_COLOR|CLICOLOR(_FORCE)?|(GIT_)?PAGER|MPLBACKEND""",
    re.VERBOSE,
)
_OF_THIS_HOST = re.compile(r"(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|XDG_RUNTIME_DIR|HOSTNAME")
_OF_THIS_ALLOCATION = re.compile(r"TMP(DIR)?|(OMP|MKL|OPENBLAS)_NUM_THREADS|ENVIRONMENT")
_OF_THIS_LOGIN = re.compile(r"(SSH|DBUS|XDG|VSCODE|GPG|KRB5)\w*|XAUTHORITY|INVOCATION_ID")
# sbatch lets its variables overrule the script, so only these stay, and only where the option is not set.
_SITE_DEFAULTS = {
    "SBATCH_ACCOUNT": "account",
    "SBATCH_PARTITION": "partition",
    "SBATCH_QOS": "qos",
    "SBATCH_RESERVATION": "reservation",
    "SBATCH_CONSTRAINT": "constraint",
    "SBATCH_TIMELIMIT": "time",
    "SBATCH_WCKEY": "wckey",
}
_SECRET_NAME = re.compile(
    r"TOKEN(?!IZER)|SECRET|PASS|_PW|KEY|CRED|AUTH|COOKIE|JWT|PRIVATE|WEBHOOK|DSN|(^|_)PAT$", re.IGNORECASE
)
_SECRET_VALUE = re.compile(r"://\S*[@?]|password|^[^/].*?(?=[\w+=-]*\d)(?=[\w+=-]*[a-z])[\w+=-]{19,}", re.I | re.S)


def _is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _SECRET_VALUE.search(value))


def inherited(local: bool) -> dict[str, str]:
    """This process's environment, as a job should get it."""
    ours = dict(os.environ)
    dropped = [_NEVER] if local else [_NEVER, _OF_THIS_HOST]
    if "SLURM_JOB_ID" in ours and not local:
        dropped.append(_OF_THIS_ALLOCATION)
    tokens = {value for name, value in ours.items() if _NEVER.fullmatch(name) and "TOKEN" in name and value}
    return {
        name: value
        for name, value in ours.items()
        if not any(pattern.fullmatch(name) for pattern in dropped)
        and not any(token == value or (len(token) >= 8 and token in value) for token in tokens)
    }


def recordable(environment: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """The variables that go into the run's folder, and the names of those whose values do not."""
    withheld = sorted(name for name, value in environment.items() if _is_secret(name, value))
    return {name: value for name, value in environment.items() if name not in withheld}, withheld


def _tag(name: str, salt: str) -> str:
    return hashlib.sha256(os.fsencode(f"{salt} {name} {os.environ.get(name)}")).hexdigest()[:4]


def tags(withheld: list[str], salt: str) -> dict[str, str]:
    """Sixteen bits of each secret's hash: enough to see that it has changed, and too few to find it by."""
    return {name: _tag(name, salt) for name in withheld}


def changed_secrets(withheld: list[str], earlier: Mapping[str, str], salt: str) -> list[str]:
    return [name for name in withheld if not _OF_THIS_LOGIN.fullmatch(name) and earlier.get(name) != _tag(name, salt)]


def for_job(spec: Spec, options: Options) -> dict[str, str]:
    """The recorded environment, with its secrets taken from whoever submits."""
    environment = spec.environment | {name: os.environ[name] for name in spec.withheld if name in os.environ}
    return {
        name: value
        for name, value in environment.items()
        if not name.startswith("SBATCH_") or (name in _SITE_DEFAULTS and _SITE_DEFAULTS[name] not in options)
    }


def for_commands() -> dict[str, str]:
    """For squeue and its kin, whose variables would filter and reformat what they print."""
    filters = ("SQUEUE_", "SCANCEL_", "SINFO_", "SCONTROL_", "SLURM_CLUSTERS")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(filters)}
    return kept | {"SLURM_TIME_FORMAT": "%s"}
