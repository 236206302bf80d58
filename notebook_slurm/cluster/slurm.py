"""Slurm's commands. None of them needs the accounting database."""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

from notebook_slurm.cluster import environment
from notebook_slurm.errors import SlurmError
from notebook_slurm.store.folder import RunFolder
from notebook_slurm.store.states import JobView

ENDED = frozenset(
    {"COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "OUT_OF_MEMORY"}
    | {"BOOT_FAIL", "DEADLINE", "REVOKED"}
)
ARRAY_SCRIPT = "array.sh"
ANY_INDEX = "-%a"  # ends the name of a folder, in an array's script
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


def command(*words: str, script: str = "", env: dict[str, str] | None = None, patience: int = _PATIENCE_SECONDS) -> str:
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


def is_present() -> bool:
    """False where Slurm is missing, or is installed with no cluster to belong to."""
    if shutil.which("sbatch") is None:
        return False
    return "SLURM_CONF" in os.environ or _has_a_cluster(shutil.which("sbatch"))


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
    return RunFolder(Path(str(script.parent.parent).removesuffix("0") + index)).job_script(1)


def _squeue(which: str) -> dict[Path, JobView]:
    table = command("squeue", which, "--all", "--array", "--states=all", "-h", "-O", _COLUMNS)
    jobs = {}
    for row in table.splitlines():
        if len(cells := row.split("|", 7)) == 8:
            job_id, index, state, reason, restarts, start, end, script = cells
            times = (float(time) if time.isdigit() else None for time in (start, end))
            jobs[_own_script(Path(script), index)] = JobView(job_id, state, reason, int(restarts), *times)
    return jobs


def queue() -> dict[Path, JobView]:
    """All the user's jobs in one query, by script: unlike a job id, that is never reused."""
    return _squeue(f"--user={os.getuid()}")


def own_job(job_id: str) -> JobView:
    for job in _squeue(f"--jobs={job_id}").values():
        return job
    raise SlurmError(f"squeue does not list job {job_id}")


def lift_requeue_hold(job_id: str) -> None:
    command("scontrol", "update", f"JobId={job_id}", "StartTime=now")


@functools.cache
def signals_reach_descendants() -> bool:
    return not re.search(r"ProctrackType\s*=\s*proctrack/(cgroup|pgid)", command("scontrol", "show", "config"))


def _of_last_start(job_log: str) -> str:
    return job_log.rpartition(JOB_STARTS)[2]


def lost_a_node(job_log: str) -> bool:
    return bool(re.search(r"srun: error: .*(missing step on node|Node failure on)", _of_last_start(job_log)))


def cause_in_log(job_log: str) -> str | None:
    """Why Slurm last ended the job. It says so in the job's output, which outlives its own memory."""
    notices = re.findall(r"\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED AT (.*?)\*\*\*", _of_last_start(job_log))
    if not notices:
        return None
    return next((cause for words, cause in _CAUSES.items() if words in notices[-1].upper()), "cancelled")


def describe_partitions() -> str:
    """For the way out of a refusal."""
    try:
        rows = command("sinfo", "-h", "-o", "%R|%D|%c|%m|%G|%l").splitlines()
    except SlurmError:
        return ""
    described = []
    for row in rows[:8]:
        name, nodes, cpus, megabytes, gres, limit = row.split("|")
        extras = "" if gres == "(null)" else f", {gres}"
        described.append(f"{name} ({nodes} nodes of {cpus} CPUs, {megabytes} MB{extras}; up to {limit})")
    return f" Partitions: {', '.join(described)}{'; see sinfo for more' if len(rows) > 8 else ''}."
