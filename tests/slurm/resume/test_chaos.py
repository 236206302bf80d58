"""A short form of the drill in benchmarks/chaos.py."""

from benchmarks import chaos


def test_mixed_interruptions_at_random_moments_lose_nothing(cluster):
    tally = chaos.drill(cluster, chaos.Ours, chaos.plans(runs=1, each=4, seed=0))
    assert (tally["interruptions"], tally["identical"], tally["steps lost otherwise"]) == (4, 1, 0)
