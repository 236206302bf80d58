"""Gives the run a job. It follows backends/jobs.py."""

from contextlib import suppress

from notebook_slurm.errors import SlurmError
from notebook_slurm.lifecycle.events import Queued, Submission, Withdrawn
from tests.support.simulation.conditions import patiently


def submit(world, history, options, replacement=None, earlier_events=()):
    """Return the submission, or None if someone else has acted on the run since `replacement` was made."""
    history.refresh(is_locked=True)
    if replacement and not replacement.is_still_right(history):
        return None
    number = history.highest_submission + 1
    continues = replacement.submission if replacement and not replacement.is_resume else None
    submission = Submission(number, options, "login", nodes=1, tasks=world.plan.ranks, gpus=0, continues=continues)
    history.record_under_lock(*earlier_events, submission)
    world.submissions_under_way.add(number)
    try:
        yield
        job_id = yield from world.scheduler.sbatch(number)
    except SlurmError:
        yield from patiently(lambda: history.add_request(Withdrawn(number)))
        history.refresh(is_locked=True)
        raise
    finally:
        world.submissions_under_way.discard(number)
    with suppress(OSError):
        history.record_under_lock(Queued(number, job_id))
    if history.declared_end and history.declared_end.by_user:
        with suppress(SlurmError):
            world.scheduler.scancel(number)
    return submission
