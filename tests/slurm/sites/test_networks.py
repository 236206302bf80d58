"""Sites where the ranks have to choose a network to meet on."""

import os

import pytest
import torch
import torch.distributed as dist

import notebook_slurm as ns

pytestmark = pytest.mark.both_sites


@pytest.mark.parametrize(
    ("options", "address"),
    [({}, "n1"), ({"interface": "eth0"}, "10.77.0.11"), ({"setup": "export MASTER_ADDR=10.77.0.11"}, "10.77.0.11")],
)
def test_ranks_meet_across_nodes(cluster, options, address):
    def add_up():
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        return total.item(), os.environ["MASTER_ADDR"]

    assert ns.submit(add_up, nodes=2, **options).result() == (2, address)


def test_an_interface_that_the_nodes_lack_is_named(cluster):
    with pytest.raises(ns.RunFailed, match="interface is ib0, but n1 has IPv4 addresses only on eth0"):
        ns.submit(print, nodes=2, interface="ib0").result()
