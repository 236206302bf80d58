"""Short ways to write a run's events, for the tests of the life cycle's rules."""

from copy import copy

from notebook_slurm.lifecycle.controls import LEADERS_ACTIONS
from notebook_slurm.lifecycle.events import Attempt, AttemptEnded, Checkpoint, DeclaredEnd, Submission
from notebook_slurm.lifecycle.history import History
from notebook_slurm.lifecycle.kinds import TRAITS, Kind
from notebook_slurm.lifecycle.states import Cause


def submitted(number=1, continues=None, **options):
    return Submission(number, {"max_requeues": 20} | options, "login", nodes=1, tasks=1, gpus=0, continues=continues)


def started(number=1, submission=1, actions=LEADERS_ACTIONS):
    return Attempt(
        number=number,
        submission=submission,
        restart=0,
        job_id=str(100 + submission),
        nodes="node0",
        address="",
        leader_port=0,
        torch_port=0,
        token=f"token of attempt {number}",
        resumes=None,
        resumes_step=0,
        actions=actions and list(actions),
    )


def saved(step, attempt=1, **details):
    return Checkpoint(f"step-{step}", attempt, step, Cause.PERIODIC, seconds=1, files={f"step-{step}": 1}, **details)


def ended(outcome, cause=Cause.NONE, attempt=1, has_saved=False):
    return AttemptEnded(attempt, outcome, cause, has_saved=has_saved)


def declared(state, submission=1, by_user=True):
    return DeclaredEnd(submission, state, "for the test", by_user)


def history_of(*events, kind=Kind.FIT):
    history = History(TRAITS[kind])
    for event in events:
        history.apply(copy(event))
    return history
