"""Everything that can be written in a run's two journals, one event to a line.

The tags and the fields' names are the stored format. A reader passes over fields and tags that it does not know, so a
later release may add both.
"""

from typing import Any

from msgspec import Struct

from notebook_slurm.lifecycle.states import Action, Cause, Outcome, State

# Checked option values by name. config/options.py gives each one's type.
Options = dict[str, Any]


class _Event(Struct, kw_only=True, tag_field="type"):
    time: float = 0  # filled in when it is recorded


# Jobs


class Submission(_Event, tag="submitted"):
    """The run is given a job. A requeue stays within its submission."""

    number: int
    options: Options
    host: str
    nodes: int
    tasks: int
    gpus: int
    continues: int | None  # the submission that it takes over from with no pause in between
    session: str | None = None  # the folder of the session whose job it runs in
    log_starts: list[int] = []  # by rank, the size of its log before this job
    submitted_on_cluster: str | None = None  # formats 1 and 2 do not say
    folder: str | None = None  # where the run's folder was then; formats 1 and 2 do not say
    job_id: str | None = None  # History fills this in once it is known

    @property
    def local(self) -> bool:
        """Whether it runs on the machine that submitted it, without Slurm."""
        return bool(self.options.get("local"))

    @property
    def cluster(self) -> str | None:
        """The cluster that the user named, or None for the submitting host's own."""
        return self.options.get("clusters")

    @property
    def save_signal(self) -> str | None:
        """The signal on which the work saves by itself, if it does."""
        return self.options.get("save_signal")

    @property
    def max_requeues(self) -> int:
        return int(self.options["max_requeues"])


class Queued(_Event, tag="queued"):
    """The scheduler has taken the submission."""

    submission: int
    job_id: str | None


class Withdrawn(_Event, tag="withdrawn"):
    """The scheduler has not taken the submission, so the run is as it was before."""

    submission: int


class DeclaredEnd(_Event, tag="verdict"):
    """A submission is ended without its leader: by the user, or because no attempt can or did end it."""

    submission: int
    state: State
    reason: str
    by_user: bool
    traceback: str = ""
    cause: Cause = Cause.NONE


class FollowerAdded(_Event, tag="follower"):
    """Another run was submitted with `after=` this one."""

    run: str


# Requests to the running attempt


class Request(_Event, tag="request"):
    id: str
    attempt: int  # so that a late request never reaches the next attempt
    action: Action
    options: Options | None = None  # for REQUEUE
    name: str | None = None  # of the signal, for SIGNAL
    rank: int | None = None  # for SIGNAL; None means every rank
    trial: str | None = None  # for STOP_TRIAL


class Answer(_Event, tag="answer"):
    id: str
    value: str | None = None
    error: str | None = None


# Attempts


class AttemptEnded(_Event, tag="ended"):
    attempt: int
    outcome: Outcome
    cause: Cause
    reason: str = ""
    traceback: str = ""
    has_saved: bool = False  # also through the work's own signal handler, which leaves no checkpoint of ours


class Attempt(_Event, tag="started"):
    """The job's tasks have started."""

    number: int
    submission: int
    restart: int  # the scheduler's count for this job
    job_id: str
    nodes: str
    address: str
    leader_port: int
    torch_port: int
    token: str
    resumes: str | None  # the checkpoint's name
    resumes_step: int
    actions: list[Action] | None = None  # those that its leader knows; formats 1 and 2 do not say
    # History fills these in from later events.
    deadline: float | None = None
    interrupted: Cause | None = None
    ended: AttemptEnded | None = None


class DeadlineKnown(_Event, tag="deadline"):
    deadline: float


class Interruption(_Event, tag="interrupted"):
    """The attempt is about to end for this cause, or with None, that has been called off."""

    cause: Cause | None


# Checkpoints and results


class SavingEnabled(_Event, tag="saving_enabled"):
    """The work has turned out to pass points where it can be saved."""


class Checkpoint(_Event, tag="checkpoint"):
    """Every rank has written its part of a checkpoint."""

    name: str
    attempt: int
    step: int
    cause: Cause
    seconds: float
    files: dict[str, int]  # relative to checkpoints/, with their sizes; rank 0's first
    keep: bool = False
    resumable: bool = True
    loop: int = 0  # which `job.steps` loop, or which of a cell's fits
    replaces: list[str] = []  # kept checkpoints that are no longer needed once this one exists
    outdates: list[str] = []  # and those that are needed only in order to resume the run


class CheckpointDropped(_Event, tag="dropped"):
    checkpoint: str


class NextBatch(_Event, tag="next_batch"):
    """A hash of the batch that follows a checkpoint, which a resume compares with the one that it gets."""

    checkpoint: str
    rank: int
    digest: str


class ResultSaved(_Event, tag="result"):
    name: str  # of a file in the run's folder, or of a checkpoint


class BestCheckpoint(_Event, tag="best"):
    """The user's ModelCheckpoint has chosen this file."""

    path: str


class LayersSaved(_Event, tag="layers"):
    """The model's `setup()` made layers that the notebook's model lacks, and they are in layers.pkl."""


class VariablesKept(_Event, tag="variables"):
    """A cell's result holds these `--out` variables."""

    names: list[str]


class TrialModel(_Event, tag="trial_model"):
    """The class of the model that a sweep's trials fit."""

    module: str
    name: str


class Memo(_Event, tag="memo"):
    """A value that a framework's adapter keeps for later attempts, such as a logger's version."""

    key: str
    value: object


class Note(_Event, tag="note"):
    """A line of `run.history`. It is only ever shown."""

    text: str


# Sessions


class RunHandedIn(_Event, tag="turn"):
    """A run joins the session's queue."""

    run: str
    submission: int


class RunAbandoned(_Event, tag="abandoned"):
    """The user has cancelled a run whose folder is no longer where the run's leader reads it."""

    run: str


class SessionClosed(_Event, tag="session_closed"):
    """The session takes no more runs, and is about to free its nodes."""

    reason: str


class SessionActivity(_Event, tag="session_activity"):
    attempt: int
    running: str | None
    waiting: int
    frees_at: float | None


class SessionAddress(_Event, tag="session_address"):
    """An empty datagram to this address makes the session look at its queue at once."""

    host: str
    port: int


class SessionCapacity(_Event, tag="session_capacity"):
    """What the session has on each node. A memory of 0 is not limited."""

    cpus: int
    memory: int


class SessionSecrets(_Event, tag="session_secrets"):
    """Salted hashes, by which a change to a secret variable can be noticed."""

    tags: dict[str, str]


Event = (
    Submission
    | Queued
    | Withdrawn
    | DeclaredEnd
    | FollowerAdded
    | Request
    | Answer
    | Attempt
    | AttemptEnded
    | DeadlineKnown
    | Interruption
    | SavingEnabled
    | Checkpoint
    | CheckpointDropped
    | NextBatch
    | ResultSaved
    | BestCheckpoint
    | LayersSaved
    | VariablesKept
    | TrialModel
    | Memo
    | Note
    | RunHandedIn
    | RunAbandoned
    | SessionClosed
    | SessionActivity
    | SessionAddress
    | SessionCapacity
    | SessionSecrets
)
