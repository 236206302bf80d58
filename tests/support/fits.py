"""A fit to interrupt, and checks of how it resumed."""

from tests.support.cluster import until
from tests.training import Net, assert_same_weights, loaders, resumes


def simple():
    return Net(), loaders(), {"max_epochs": 20}


def training(run, attempt=1):
    """Until this attempt has made two steps."""
    until(lambda: run.attempt == attempt and run.state == "running")
    first = run.tracker.history.attempts[-1].resumes_step
    until(lambda: (attempt == 1 or not first or len(resumes(run)) >= attempt - 1) and run.step > first + 1)
    return run


def assert_exact(run, expected, count):
    assert_same_weights(run.result(), expected)
    assert [line.startswith("resumed exactly") for line in resumes(run)] == [True] * count


def check_resumes(run, count):
    assert [line.rpartition(" at step")[0] for line in resumes(run)] == ["resumed exactly"] * count
