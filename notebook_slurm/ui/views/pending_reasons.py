"""Puts Slurm's reason for a pending job into plain words."""

import re

_WAITING_FOR = {
    "None": "waiting for the scheduler",
    "Priority": "waiting behind jobs of higher priority",
    "Resources": "waiting for nodes to come free",
    "BeginTime": "held until its start time",
    "Dependency": "waiting for another job",
    "DependencyNeverSatisfied": "the job that it waits for did not succeed, so it will not start",
    "JobArrayTaskLimit": "waiting for others of its array to end",
    "JobHeldUser": "held; scontrol release lets it start",
    "JobHeldAdmin": "held by an administrator",
    "Licenses": "waiting for a licence",
    "Reservation": "waiting for its reservation to begin",
    "Cleaning": "its last attempt is being cleaned up",
    "Prolog": "its nodes are being prepared",
    "ReqNodeNotAvail": "the nodes that it needs are down, or reserved before it would end; a shorter --time may help",
    "Nodes": "the nodes that it needs are down, drained, or taken by jobs of other partitions",
    "launch": "its last start failed, so it is held; scontrol release lets it try again",
    "BadConstraints": "no node meets its constraints, so it will not start",
    "InvalidAccount": "its account is not valid, so it will not start",
    "InvalidQOS": "its QOS is not valid, so it will not start",
    "PartitionDown": "its partition is down",
    "PartitionInactive": "its partition is closed",
    "PartitionTimeLimit": "its time is over the partition's limit, so it will not start",
    "PartitionNodeLimit": "its nodes are over the partition's limit, so it will not start",
    "PartitionConfig": "it asks for more than the partition has, so it will not start",
}
_LIMITED = {"min(ute)?s": "hours", "gres": "GPUs", "cpu": "CPUs", "mem": "memory", "wall": "time", "node": "nodes"}


def _limit(reason: str) -> str | None:
    """Explain a reason that names a limit, or return None. Slurm has over a hundred, such as QOSMaxGRESPerUser."""
    if not re.match("QOS|Assoc|Max", reason):
        return None
    whose = "its QOS's" if reason.startswith("QOS") else "your account's"
    if reason.startswith("QOSMin"):
        return f"it asks for less than {whose} minimum, so it will not start"
    what = next((words for pattern, words in _LIMITED.items() if re.search(pattern, reason, re.I)), "jobs")
    if "PerJob" in reason or "PerNode" in reason:
        return f"it asks for more {what} than {whose} limit, so it will not start"
    return f"waiting, because {whose} limit on {what} is reached"


def in_plain_words(reason: str) -> str:
    """Return why a job waits, given the reason that squeue prints."""
    if known := _WAITING_FOR.get(re.split("[ ,_]", reason)[0]):
        return known
    return f"{_limit(reason) or 'waiting'} ({reason})"
