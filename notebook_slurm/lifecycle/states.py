"""The states of a run, and every way from one to another.

A *run* is one piece of work, and it lives in a folder. A *job* is what Slurm, this machine or a session gives it to run
in. An *attempt* is one start of that job's tasks. Each attempt has one *leader*, the process that decides when the
ranks save and when they end.

No file holds a run's state. The leader and the user's processes append events (events.py) to the folder's journals,
and the state is worked out from those events and from what the scheduler says of the job (status.py).

When a running job is preempted, this is what happens:

1. Slurm sends SIGTERM to every task. Each task's supervisor passes that on to the leader.
2. The leader has the ranks agree on a step, and they save a checkpoint there (leader/decisions.py). It records the
   checkpoint once every rank has written its part. Only then does the checkpoint count.
3. The leader tells the ranks to exit, and records that the attempt has ended (ending.py).
4. If the site requeues preempted jobs, the run is REQUEUING. When Slurm starts the job again, a new attempt loads the
   newest checkpoint (starting.py), and the run is RUNNING. Where the site gives a grace time, Slurm would take the
   early exit for completion, so the leader requeues the job itself.
5. If the site cancels preempted jobs instead, the run is PAUSED, and `resume()` gives it a new job.

If Slurm kills the job before the save is done, the next attempt starts from the checkpoint before.

The table at the end of this file lists every change of state. It decides which controls apply (controls.py), the
diagram in the docs is drawn from it, and the tests hold that a run never moves in any other way.

The values of these enums are stored in run folders, so they must not change.
"""

from enum import StrEnum
from typing import NamedTuple


class State(StrEnum):
    PENDING = "pending"  # it waits for its job to start
    RUNNING = "running"
    REQUEUING = "requeuing"  # an attempt has ended, and it waits for the next
    PAUSED = "paused"  # it has no job, and waits for resume()
    COMPLETED = "completed"  # the work has returned, and its result is saved
    STOPPED = "stopped"  # the user ended it early, and keeps what it had reached
    FAILED = "failed"
    CANCELLED = "cancelled"


LIVE = frozenset({State.PENDING, State.RUNNING, State.REQUEUING})
WAITING = frozenset({State.PENDING, State.REQUEUING})
FINAL = frozenset(State) - LIVE
SUCCEEDED = frozenset({State.COMPLETED, State.STOPPED})
RESUMABLE = FINAL - {State.COMPLETED}


class Outcome(StrEnum):
    """How an attempt ended."""

    REQUEUING = "requeuing"
    TERMINATED = "terminated"  # by the scheduler, whose next move decides whether the run goes on
    PAUSED = "paused"
    COMPLETED = "completed"
    STOPPED = "stopped"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def final_state(self) -> State | None:
        """The state in which this leaves the run, or None if the run may go on by itself."""
        return None if self in (Outcome.REQUEUING, Outcome.TERMINATED) else State(self)


class Cause(StrEnum):
    """Why a checkpoint was saved, or why an attempt or a run ended."""

    NONE = ""

    # The user asked.
    CHECKPOINT_ASKED = "checkpoint asked"
    REQUEUE_ASKED = "requeue asked"
    PAUSE_ASKED = "pause asked"
    STOP_ASKED = "stop asked"
    CANCELLED = "cancelled"

    # The scheduler or the session ended the job.
    TIME_LIMIT = "time limit"
    DEADLINE = "deadline"
    PREEMPTED = "preempted"
    REQUEUED_FROM_OUTSIDE = "requeued from outside"
    NODE_FAILURE = "node failure"
    SESSION_ENDED = "its session ended"
    UNEXPLAINED_SIGTERM = "SIGTERM"

    # The work saved on its way.
    PERIODIC = "periodic"
    END_OF_LOOP = "end of loop"
    TRIAL_ENDED = "trial ended"
    RESULT = "result"

    # Something went wrong.
    WORK_FAILED = "the work failed"
    OUT_OF_MEMORY = "out of memory"
    RESULT_NOT_SAVED = "the result was not saved"
    NEVER_STARTED = "never started"
    JOB_DIED = "its job died"
    FOLDER_DELETED = "its folder was deleted"

    UNKNOWN = "unknown"

    @classmethod
    def _missing_(cls, value: object) -> "Cause":
        """A later release may record causes that this one does not know."""
        return cls.UNKNOWN


class Action(StrEnum):
    """What the user can ask of a run."""

    CHECKPOINT = "checkpoint"
    REQUEUE = "requeue"
    PAUSE = "pause"
    RESUME = "resume"
    STOP = "stop"
    CANCEL = "cancel"
    SIGNAL = "signal"
    STACKS = "stacks"
    STOP_TRIAL = "stop_trial"
    UNKNOWN = "unknown"

    @classmethod
    def _missing_(cls, value: object) -> "Action":
        """A later release may ask for what this one does not know."""
        return cls.UNKNOWN


class Happening(StrEnum):
    """What changes a run's state without the user asking."""

    JOB_STARTS = "its job starts"
    WORK_RETURNS = "the work returns"
    CANCEL_COMES_TOO_LATE = "the work had just returned"
    WORK_FAILS = "the work or its job fails"
    INTERRUPTED = "time limit, preemption or a lost node"
    NOT_REQUEUED = "it cannot be requeued"
    SCANCEL = "scancel"


class Transition(NamedTuple):
    sources: frozenset[State]
    trigger: Action | Happening
    target: State | None  # None leaves the state as it is


_RUNNING = frozenset({State.RUNNING})
_PAUSED = frozenset({State.PAUSED})

TRANSITIONS = (
    Transition(WAITING, Happening.JOB_STARTS, State.RUNNING),
    Transition(_RUNNING, Happening.WORK_RETURNS, State.COMPLETED),
    Transition(frozenset({State.CANCELLED}), Happening.CANCEL_COMES_TOO_LATE, State.COMPLETED),
    Transition(_RUNNING, Happening.INTERRUPTED, State.REQUEUING),
    Transition(LIVE, Happening.NOT_REQUEUED, State.PAUSED),
    Transition(LIVE, Happening.WORK_FAILS, State.FAILED),
    Transition(LIVE, Happening.SCANCEL, State.CANCELLED),
    Transition(_RUNNING, Action.REQUEUE, State.REQUEUING),
    Transition(WAITING, Action.REQUEUE, None),  # with new options, it gets another job
    Transition(LIVE, Action.PAUSE, State.PAUSED),
    Transition(LIVE | _PAUSED, Action.STOP, State.STOPPED),
    Transition(LIVE | _PAUSED, Action.STOP, State.CANCELLED),  # if there is nothing to keep yet
    Transition(LIVE | _PAUSED, Action.CANCEL, State.CANCELLED),
    Transition(RESUMABLE, Action.RESUME, State.PENDING),  # and back again, if Slurm does not take the job
    Transition(_RUNNING, Action.CHECKPOINT, None),
    Transition(_RUNNING, Action.SIGNAL, None),
    Transition(_RUNNING, Action.STACKS, None),
    Transition(_RUNNING, Action.STOP_TRIAL, None),
)
