"""Hands a job script to Slurm, and explains a refusal."""

import re
import time
from contextlib import suppress
from pathlib import Path

from notebook_slurm.backends.slurm_tools import commands
from notebook_slurm.config.options import Options
from notebook_slurm.errors import SlurmError
from notebook_slurm.private import submitit

_LOST_REPLY_SECONDS = 20
# sbatch's words when the controller may have taken the job all the same.
_LOST_REPLY = re.compile("timed out|zero bytes|connection|communication", re.IGNORECASE)
_NO_SUCH_NODES = "Requested node configuration is not available"
LONGEST_SECONDS = submitit.SBATCH_SECONDS + _LOST_REPLY_SECONDS + 40  # that a submission can be under way


def _not_taken(reason: str) -> SlurmError:
    return SlurmError(f"Slurm did not take the job: {reason}. Try again when `sinfo` answers.", is_temporary=True)


def _refusal(error: object, options: Options) -> SlurmError:
    reason = commands.complaint(str(error)).rstrip(".")
    if commands.is_not_answering(reason):
        return _not_taken(reason)
    if "MaxSubmit" in reason or "GrpSubmit" in reason:
        return SlurmError(
            f"Slurm refused the job, because you may have no more jobs in the queue ({reason.partition(';')[0]})."
            " Each item of a map counts as one. Wait for some to end, or submit fewer at a time."
        )
    is_about_resources = not re.search("unrecognized option|invalid (account|qos|cluster)|no cluster", reason.lower())
    partitions = commands.describe_partitions(options.get("clusters")) if is_about_resources else ""
    return SlurmError(f"Slurm refused the job: {reason}.{partitions}")


def cluster_to_record() -> str | None:
    """Return this host's cluster, by which another that shares the home folder knows that the job is not its own."""
    try:
        return commands.own_cluster()
    except SlurmError as error:
        raise _not_taken(str(error).rstrip(".")) from None


def _awaits_its_nodes(cluster: str | None) -> bool:
    """Return whether the controller has just started, and has not heard from all of its nodes."""
    try:
        return bool(commands.table("sinfo", "-h", "--states=unknown", "-o", "%N|%t", cluster=cluster))
    except SlurmError as error:
        return error.is_temporary


def test(script: str, variables: dict[str, str], options: Options) -> None:
    """Raise if Slurm would refuse the script, without queueing anything."""
    # A controller that awaits its nodes fails the test of a job that it would take.
    may_refuse_wrongly = _awaits_its_nodes(options.get("clusters"))
    try:
        commands.command("sbatch", "--test-only", script=script, env=variables)
    except SlurmError as error:
        if may_refuse_wrongly and _NO_SUCH_NODES in str(error):
            raise _not_taken("it has not heard from its nodes yet") from None
        raise _refusal(error, options) from None


def _find_in_queue(key: Path, cluster: str | None) -> str | None:
    give_up_at = time.monotonic() + _LOST_REPLY_SECONDS
    while True:
        with suppress(SlurmError):  # the controller is still away
            if job := commands.queue(cluster).get(key):
                return job.id.partition("_")[0]
        if time.monotonic() >= give_up_at:
            return None
        time.sleep(2)


def submit(script: Path, cwd: str, variables: dict[str, str], key: Path, options: Options) -> str:
    """Queue the script and return the job's id. `key` is what `commands.queue` will know the job by."""
    try:
        return submitit.sbatch(script, cwd, variables)
    except submitit.Refused as error:
        # It is never sent again, because the controller may have queued the first.
        if _LOST_REPLY.search(str(error)) and (job_id := _find_in_queue(key, options.get("clusters"))):
            return job_id
        raise _refusal(error, options) from None
