"""Slurm's commands."""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

from notebook_slurm.config import environment
from notebook_slurm.errors import SlurmError
from notebook_slurm.lifecycle.status import JobState, JobView
from notebook_slurm.store.folder import RunFolder

ARRAY_SCRIPT = "array.sh"
_PATIENCE_SECONDS = 30
# The script's path comes last because it may hold the separator.
_COLUMNS = "JobArrayID:|,ArrayTaskID:|,State:|,Reason:|,RestartCnt:|,StartTime:|,EndTime:|,Command:"
_NOT_ANSWERING = re.compile(
    "contact slurm controller|timed out|zero bytes|connection|communication|temporarily|standby mode", re.IGNORECASE
)


def is_not_answering(output: str) -> bool:
    """Return whether a command's complaint means that the controller is away, rather than that it said no."""
    return bool(_NOT_ANSWERING.search(output))


def complaint(output: str) -> str:
    """Return what a Slurm command printed, as one line without its prefixes."""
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
        raise SlurmError(f"{words[0]} did not answer in {patience} s", is_temporary=True) from None
    except OSError as error:
        raise SlurmError(f"{words[0]} cannot be run here: {error.strerror}") from None
    if done.returncode < 0:
        raise SlurmError(f"{words[0]} was ended by signal {-done.returncode}", is_temporary=True)
    if done.returncode:
        reason = complaint(done.stderr or done.stdout)
        raise SlurmError(reason, is_temporary=is_not_answering(reason))
    return done.stdout


def table(program: str, *arguments: str, cluster: str | None) -> list[list[str]]:
    """Return the rows of a command that prints `|` between its columns, without the line that names the cluster."""
    return [row.split("|") for row in command(program, *arguments, cluster=cluster).splitlines() if "|" in row]


def is_present() -> bool:
    """Return False where Slurm is missing, or is installed with no cluster to belong to."""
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
    """Return the path by which a run knows its job, which for an array's element is not the script that Slurm has.

    An array's script lies in its first run's folder, and each element stands for its own run's first job.
    """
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
            jobs[_own_script(Path(script), index)] = JobView(job_id, JobState(state), reason, int(restarts), *times)
    return jobs


def queue(cluster: str | None = None) -> dict[Path, JobView]:
    """Return all the user's jobs by their scripts. Unlike a job id, a script's path is never reused."""
    return _squeue(f"--user={os.getuid()}", cluster)


class Queues:
    """The user's jobs at one moment. Each cluster is asked at most once, however many jobs are looked up."""

    def __init__(self) -> None:
        self._answers: dict[str | None, dict[Path, JobView] | SlurmError] = {}

    def of(self, cluster: str | None) -> dict[Path, JobView]:
        if cluster not in self._answers:
            try:
                self._answers[cluster] = queue(cluster)
            except SlurmError as error:
                self._answers[cluster] = error
        if isinstance(answer := self._answers[cluster], SlurmError):
            raise SlurmError(str(answer), answer.is_temporary)
        return answer


def own_job(job_id: str) -> JobView:
    for job in _squeue(f"--jobs={job_id}").values():
        return job
    raise SlurmError(f"squeue does not list job {job_id}")


def lift_requeue_hold(job_id: str, cluster: str | None) -> None:
    command("scontrol", "update", f"JobId={job_id}", "StartTime=now", cluster=cluster)


def field(name: str, described: str) -> str:
    """Return the value of a field in what `scontrol show` prints, or "" if it has none."""
    found = re.search(rf"(?:^|\s){name}\s*=\s*(\S+)", described)
    return found[1] if found else ""


def setting(name: str, patience: int = _PATIENCE_SECONDS) -> str:
    return field(name, command("scontrol", "show", "config", patience=patience))


def own_cluster() -> str | None:
    """Return the name of the cluster that this host's commands act on, or None where scontrol may not be used."""
    return _cluster_of(os.environ.get("SLURM_CONF"))


@functools.cache
def _cluster_of(configuration: str | None) -> str | None:
    try:
        return setting("ClusterName") or None
    except SlurmError as error:
        if error.is_temporary:
            raise
        return None


def describe_partitions(cluster: str | None = None) -> str:
    """Return a sentence about the partitions, to show the way out of a refusal."""
    try:
        rows = table("sinfo", "-h", "-o", "%R|%D|%c|%m|%G|%l", cluster=cluster)
    except SlurmError:
        return ""
    described = []
    for name, nodes, cpus, megabytes, gres, limit in rows[:8]:
        extras = "" if gres == "(null)" else f", {gres}"
        described.append(f"{name} ({nodes} nodes of {cpus} CPUs, {megabytes} MB{extras}; up to {limit})")
    return f" Partitions: {', '.join(described)}{'; see sinfo for more' if len(rows) > 8 else ''}."
