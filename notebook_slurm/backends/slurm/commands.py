"""Slurm's commands."""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

from notebook_slurm.config import environment
from notebook_slurm.errors import SlurmError
from notebook_slurm.store.folder import RunFolder
from notebook_slurm.store.states import JobView

ENDED = frozenset(
    {"COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "OUT_OF_MEMORY"}
    | {"BOOT_FAIL", "DEADLINE", "REVOKED"}
)
ARRAY_SCRIPT = "array.sh"
JOB_STARTS = "notebook-slurm: job starts on"
_PATIENCE_SECONDS = 30
# The script's path comes last because it may hold the separator.
_COLUMNS = "JobArrayID:|,ArrayTaskID:|,State:|,Reason:|,RestartCnt:|,StartTime:|,EndTime:|,Command:"
_CAUSES = {
    "TIME LIMIT": "time limit",
    "PREEMPTION": "preempted",
    "JOB REQUEUE": "requeued from outside",
    "NODE FAILURE": "node failure",
}


def complaint(output: str) -> str:
    """What a Slurm command printed, as one line without its prefixes."""
    noise = r"^\w+: (error|fatal): (Batch job submission failed: )?|^allocation failure: "
    parts = [re.sub(noise, "", line).strip() for line in output.splitlines()]
    return "; ".join(dict.fromkeys(filter(None, parts)))


def command(
    program: str,
    *arguments: str,
    cluster: str | None = None,
    script: str = "",
    env: dict[str, str] | None = None,
    patience: int = _PATIENCE_SECONDS,
) -> str:
    """Run one of Slurm's commands and return what it prints. Without `cluster` it acts on this host's own."""
    # Only naming another cluster needs the accounting database, which a job's nodes may not reach.
    is_elsewhere = cluster and cluster != os.environ.get("SLURM_CLUSTER_NAME")
    words = [program, f"--clusters={cluster}", *arguments] if is_elsewhere else [program, *arguments]
    try:
        done = subprocess.run(
            words,
            input=script,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            env=env or environment.for_commands(),
            timeout=patience,
            start_new_session=True,  # interrupting a cell must not reach the watcher's query
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{words[0]} did not answer in {patience} s") from None
    except OSError as error:
        raise SlurmError(f"{words[0]} cannot be run here: {error.strerror}") from None
    if done.returncode:
        raise SlurmError(complaint(done.stderr or done.stdout))
    return done.stdout


def table(program: str, *arguments: str, cluster: str | None) -> list[list[str]]:
    """Return the rows of a command that prints `|` between its columns, without the line that names the cluster."""
    return [row.split("|") for row in command(program, *arguments, cluster=cluster).splitlines() if "|" in row]


def is_present() -> bool:
    """False where Slurm is missing, or is installed with no cluster to belong to."""
    if shutil.which("sbatch") is None:
        return False
    return "SLURM_CONF" in os.environ or _has_a_cluster(shutil.which("sbatch"))


def is_configured() -> bool:
    """Return whether this machine belongs to a cluster, even if Slurm's commands are not on PATH."""
    usual_files = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
    return bool(os.environ.keys() & {"SLURM_CONF", "SLURM_CONF_SERVER"}) or any(map(os.path.exists, usual_files))


@functools.cache
def _has_a_cluster(sbatch: str) -> bool:
    try:
        command(sbatch, "--version")
    except SlurmError as error:
        return "Unknown host" not in str(error)
    return True


def _own_script(script: Path, index: str) -> Path:
    """An array's script lies in its first run's folder, and each element stands for its own run's first job."""
    if script.name != ARRAY_SCRIPT or not index.isdigit():
        return script
    stem, _, first = str(script.parent.parent).rpartition("-")
    return RunFolder(Path(f"{stem}-{int(first) + int(index)}")).job_script(1) if first.isdigit() else script


def _squeue(which: str, cluster: str | None = None) -> dict[Path, JobView]:
    listed = command("squeue", which, "--all", "--array", "--states=all", "-h", "-O", _COLUMNS, cluster=cluster)
    jobs = {}
    for row in listed.splitlines():
        if len(cells := row.split("|", 7)) == 8:
            job_id, index, state, reason, restarts, start, end, script = cells
            times = (float(time) if time.isdigit() else None for time in (start, end))
            jobs[_own_script(Path(script), index)] = JobView(job_id, state, reason, int(restarts), *times)
    return jobs


def queue(cluster: str | None = None) -> dict[Path, JobView]:
    """All the user's jobs in one query, by script: unlike a job id, that is never reused."""
    return _squeue(f"--user={os.getuid()}", cluster)


def own_job(job_id: str) -> JobView:
    for job in _squeue(f"--jobs={job_id}").values():
        return job
    raise SlurmError(f"squeue does not list job {job_id}")


def lift_requeue_hold(job_id: str, cluster: str | None) -> None:
    command("scontrol", "update", f"JobId={job_id}", "StartTime=now", cluster=cluster)


@functools.cache
def signals_reach_descendants() -> bool:
    return not re.search(r"ProctrackType\s*=\s*proctrack/(cgroup|pgid)", command("scontrol", "show", "config"))


def of_last_start(job_log: str) -> str:
    """Return what follows the line with which the job last began. A requeued job goes on in the same log."""
    _, began, rest = job_log.rpartition(JOB_STARTS)
    return rest.partition("\n")[2] if began else rest


def lost_a_node(job_log: str) -> bool:
    return bool(re.search(r"srun: error: .*(missing step on node|Node failure on)", of_last_start(job_log)))


def cause_in_log(job_log: str) -> str | None:
    """Why Slurm last ended the job. It says so in the job's output, which outlives its own memory."""
    notices = re.findall(r"\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED AT (.*?)\*\*\*", of_last_start(job_log))
    if not notices:
        return None
    return next((cause for words, cause in _CAUSES.items() if words in notices[-1].upper()), "cancelled")


def describe_partitions(cluster: str | None = None) -> str:
    """For the way out of a refusal."""
    try:
        rows = table("sinfo", "-h", "-o", "%R|%D|%c|%m|%G|%l", cluster=cluster)
    except SlurmError:
        return ""
    described = []
    for name, nodes, cpus, megabytes, gres, limit in rows[:8]:
        extras = "" if gres == "(null)" else f", {gres}"
        described.append(f"{name} ({nodes} nodes of {cpus} CPUs, {megabytes} MB{extras}; up to {limit})")
    return f" Partitions: {', '.join(described)}{'; see sinfo for more' if len(rows) > 8 else ''}."
