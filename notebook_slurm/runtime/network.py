"""The addresses at which a job's nodes find each other.

A node's own name is the usual answer. But Debian maps it to 127.0.1.1 on that node itself, and gloo and Ray would then
tell the other nodes to connect there.
"""

import ipaddress
import os
import socket

from notebook_slurm.errors import UsageError
from notebook_slurm.lifecycle.events import Submission
from notebook_slurm.runtime.task import Task

FIRST_NODES_ADDRESS = "address of the first node"  # the leader shares it under this key
LOOPBACK = "127.0.0.1"


def is_reachable_from_other_nodes(host: str) -> bool:
    try:
        return not ipaddress.ip_address(socket.gethostbyname(host)).is_loopback
    except OSError:
        return False


def _interfaces() -> list[tuple[str, str]]:
    """Return this node's network interfaces, once for each IPv4 address."""
    import psutil

    found = psutil.net_if_addrs().items()
    return [(name, each.address) for name, addresses in found for each in addresses if each.family == socket.AF_INET]


def address_on(interface: str) -> str:
    for name, address in _interfaces():
        if name == interface:
            return address
    present = ", ".join(dict.fromkeys(name for name, _ in _interfaces() if name != "lo"))
    raise UsageError(f"interface is {interface}, but {socket.gethostname()} has IPv4 addresses only on {present}.")


def meeting_address(task: Task, submission: Submission) -> str:
    """On the first node, return the address that the other nodes are to connect to."""
    if submission.nodes == 1:
        return LOOPBACK
    if "interface" in submission.options:
        return address_on(submission.options["interface"])
    # A line such as MASTER_ADDR=localhost, pasted from a script for one node, would leave the others unable to join.
    if task.master_address and task.master_address != "localhost" and not task.master_address.startswith("127."):
        return task.master_address
    return socket.gethostname()


def needs_to_name_an_interface(task: Task, submission: Submission) -> bool:
    if submission.nodes == 1:
        return False
    is_chosen = "interface" in submission.options or task.master_address is not None
    return is_chosen or not is_reachable_from_other_nodes(socket.gethostname())


def name_the_interface(own_address: str, submission: Submission) -> None:
    """Tell torch's communication libraries which network to use."""
    if chosen := submission.options.get("interface"):
        os.environ.update(GLOO_SOCKET_IFNAME=chosen, NCCL_SOCKET_IFNAME=f"={chosen}", TP_SOCKET_IFNAME=chosen)
        return
    # NCCL passes over the loopback interface by itself, and may know of a faster one.
    for name, address in _interfaces():
        if address == own_address:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("TP_SOCKET_IFNAME", name)
