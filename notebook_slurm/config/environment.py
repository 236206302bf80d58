"""Chooses the environment variables that a job gets, and those of them that may be written to its folder."""

import os
import re
from collections.abc import Mapping

from notebook_slurm.config import secrets, wrapper
from notebook_slurm.config.options import Options
from notebook_slurm.store.folder import Spec

# They describe the kernel, its server, or the job that the kernel runs in.
_NEVER_INHERITED = re.compile(
    r"""(SLURMD?|SRUN|SALLOC|PMIX?|SUBMITIT|NBSLURM|TORCHELASTIC|JUPYTERHUB|JPY)_.*
    |JUPYTER_.*(TOKEN|SECRET|PASSWORD).*|CONFIGPROXY_AUTH_TOKEN|WANDB_(_)?SERVICE|PYDEVD_.*
    |(LOCAL_|GROUP_|NODE_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)
    |FORCE_COLOR|CLICOLOR(_FORCE)?|(GIT_)?PAGER|MPLBACKEND""",
    re.VERBOSE,
)
# A site or a user sets these as defaults for srun. Slurm itself never sets them.
_SRUN_DEFAULTS = re.compile(
    r"""SLURM_(MPI_TYPE|EXIT_ERROR|EXIT_IMMEDIATE|TIME_FORMAT|PMIX_(DIRECT_CONN|SAMEARCH|TIMEOUT|FENCE)\w*)
    |PMIX_MCA_\w+""",
    re.VERBOSE,
)
# These are defaults for srun too, but inside a job Slurm sets them itself, to describe that job.
_SRUN_DEFAULTS_OUTSIDE_A_JOB = re.compile(
    r"SLURM_(ACCOUNT|CPU_BIND|MEM_BIND|HINT|DISTRIBUTION|NETWORK|THREADS_PER_CORE|UMASK|(CPU|GPU|ACCTG)_FREQ(_REQ)?)"
)
# These tell a host how to reach the controller. That may differ between hosts, so whoever submits supplies them.
_CONTROLLER_ACCESS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_HOST_SPECIFIC = re.compile(
    r"(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|XDG_RUNTIME_DIR|HOSTNAME"
)
_ALLOCATION_SPECIFIC = re.compile(r"TE?MP(DIR)?|(OMP|MKL|OPENBLAS)_NUM_THREADS|ENVIRONMENT")
# sbatch lets its variables overrule the script, so only these stay, and only where the option is not set.
_SBATCH_DEFAULTS = {
    "SBATCH_ACCOUNT": "account",
    "SBATCH_PARTITION": "partition",
    "SBATCH_QOS": "qos",
    "SBATCH_RESERVATION": "reservation",
    "SBATCH_CONSTRAINT": "constraint",
    "SBATCH_TIMELIMIT": "time",
    "SBATCH_WCKEY": "wckey",
}


def _folders_of_the_kernels_job() -> list[str]:
    """Return the temporary folders that exist on this node only, and only until the kernel's own job ends."""
    job_id = os.environ["SLURM_JOB_ID"]
    named_after_the_job = [folder for name in ("TMPDIR", "TMP") if job_id in (folder := os.environ.get(name, ""))]
    folders = [*named_after_the_job, os.environ.get("SLURM_TMPDIR", "")]
    return [folder.rstrip("/") for folder in folders if folder.rstrip("/") not in ("", "/tmp")]


def _without_paths_in(folders: list[str], environment: dict[str, str]) -> dict[str, str]:
    """Leave out each variable that points into the folders, or that entry of it if it is a list such as PATH."""
    inside = tuple(f"{folder}/" for folder in folders)
    kept = {}
    for name, value in environment.items():
        if entries := [entry for entry in value.split(":") if not f"{entry}/".startswith(inside)]:
            kept[name] = ":".join(entries)
    return kept


def inherited(local: bool) -> dict[str, str]:
    """Return this process's environment, as a job should get it."""
    ours = dict(os.environ)
    leaves_a_job = "SLURM_JOB_ID" in ours and not local
    dropped, kept_anyway = [_NEVER_INHERITED], []
    if not local:
        dropped.append(_HOST_SPECIFIC)
        kept_anyway.append(_SRUN_DEFAULTS)
        # torch sets this itself, from this host's TMPDIR, as soon as it has made an optimizer.
        if os.path.basename(ours.get("TORCHINDUCTOR_CACHE_DIR", "")).startswith("torchinductor_"):
            del ours["TORCHINDUCTOR_CACHE_DIR"]
    if leaves_a_job:
        dropped.append(_ALLOCATION_SPECIFIC)
        ours = _without_paths_in(_folders_of_the_kernels_job(), ours)
    elif not local:
        kept_anyway.append(_SRUN_DEFAULTS_OUTSIDE_A_JOB)

    def is_wanted(name: str) -> bool:
        return any(each.fullmatch(name) for each in kept_anyway) or not any(each.fullmatch(name) for each in dropped)

    tokens = {value for name, value in ours.items() if _NEVER_INHERITED.fullmatch(name) and "TOKEN" in name and value}
    return {
        name: value
        for name, value in ours.items()
        if is_wanted(name) and not any(token == value or (len(token) >= 8 and token in value) for token in tokens)
    }


def recordable(environment: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """Return the variables that go into the run's folder, and the names of those whose values do not."""
    withheld = secrets.names_in(environment)
    return {name: value for name, value in environment.items() if name not in withheld}, withheld


def for_job(spec: Spec, options: Options) -> dict[str, str]:
    """Return the recorded environment, with its secrets and its way to Slurm taken from whoever submits."""
    from_here = [*spec.withheld, *wrapper.secrets_used(options, spec.withheld), *_CONTROLLER_ACCESS]
    environment = {name: value for name, value in spec.environment.items() if name not in from_here}
    environment |= {name: os.environ[name] for name in from_here if name in os.environ}
    return {
        name: value
        for name, value in environment.items()
        if not name.startswith("SBATCH_") or (name in _SBATCH_DEFAULTS and _SBATCH_DEFAULTS[name] not in options)
    }


def for_commands() -> dict[str, str]:
    """Return the environment for Slurm's commands, without the variables that filter or reformat their output."""
    filters = ("SQUEUE_", "SCANCEL_", "SINFO_", "SCONTROL_", "SLURM_CLUSTERS")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(filters)}
    return kept | {"SLURM_TIME_FORMAT": "%s"}
