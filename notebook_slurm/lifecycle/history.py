"""What has happened to a run, built up one event at a time."""

from dataclasses import dataclass, field

from notebook_slurm.lifecycle import events
from notebook_slurm.lifecycle.events import Attempt, Checkpoint, DeclaredEnd, Event, Submission
from notebook_slurm.lifecycle.kinds import Traits
from notebook_slurm.lifecycle.states import State

_USERS_ENDS = (State.PAUSED, State.STOPPED, State.CANCELLED)  # where two cross, the later in this list wins


def _precedence(end: DeclaredEnd) -> int:
    return 1 + _USERS_ENDS.index(end.state) if end.by_user and end.state in _USERS_ENDS else 0


@dataclass
class SessionFacts:
    """What only a session's history holds."""

    queue: list[tuple[str, int]] = field(default_factory=list)  # every run that was handed in, with its submission
    abandoned: set[str] = field(default_factory=set)
    closed_because: str | None = None
    activity: events.SessionActivity | None = None
    address: events.SessionAddress | None = None
    capacity: events.SessionCapacity | None = None
    secret_tags: dict[str, str] = field(default_factory=dict)


class History:
    """The facts that a run's events add up to.

    A write that seemed to fail may be repeated, so applying an event twice changes nothing.
    """

    def __init__(self, traits: Traits, can_save: bool = False) -> None:
        self.traits = traits
        self.submissions: dict[int, Submission] = {}  # those that have not been withdrawn
        self.highest_submission = 0  # withdrawn ones count, so that no number is used twice
        self.attempts: list[Attempt] = []
        self.checkpoints: dict[str, Checkpoint] = {}  # those that have not been dropped, oldest first
        self.outdated: set[str] = set()  # the checkpoints that are needed only in order to resume
        self.attempts_that_saved: set[int] = set()
        self.longest_save = 0.0
        self.next_batches: dict[tuple[str, int], str] = {}  # by checkpoint and rank
        self.requests: dict[str, events.Request] = {}
        self.answers: dict[str, events.Answer] = {}
        self.followers: set[str] = set()  # the folders of the runs that wait for this one
        self.result: str | None = None
        self.best_checkpoint: str | None = None
        self.has_saved_layers = False
        self.kept_variables: list[str] = []
        self.trial_model: events.TrialModel | None = None
        self.memos: dict[str, object] = {}
        self.session = SessionFacts()
        self._notes: dict[tuple[float, str], None] = {}
        self._can_save = can_save or traits.always_saves
        self._declared_ends: dict[int, DeclaredEnd] = {}
        self._job_ids: dict[int, str | None] = {}
        self._every_submission: dict[int, Submission] = {}
        self._withdrawn: set[int] = set()
        self._dropped: dict[str, Checkpoint] = {}

    @property
    def submission(self) -> Submission:
        """The run's current submission."""
        return self.submissions[max(self.submissions)]

    @property
    def attempt(self) -> Attempt | None:
        """The latest attempt of the current submission."""
        if self.attempts and self.attempts[-1].submission == self.submission.number:
            return self.attempts[-1]
        return None

    @property
    def declared_end(self) -> DeclaredEnd | None:
        """How the current submission was ended without its leader, if it was."""
        submission = self.submission
        if self._is_withdrawn(submission.number):
            return DeclaredEnd(submission.number, State.FAILED, "it was never queued", by_user=False)
        # A job of release 0.2.0 takes no lock to submit its successor, so that can cross with a cancel.
        crossed = self._declared_ends.get(submission.continues or 0)
        if crossed and crossed.by_user and submission.number not in self._declared_ends:
            return crossed
        return self._declared_ends.get(submission.number)

    @property
    def can_save(self) -> bool:
        return self._can_save or self.submission.save_signal is not None

    @property
    def notes(self) -> list[tuple[float, str]]:
        """The lines for the user, each with its time, oldest first."""
        return sorted(self._notes, key=lambda note: note[0])

    def attempts_since_resume(self) -> list[Attempt]:
        """Return the attempts since the user last submitted or resumed the run."""
        first = self.submission
        while first.continues in self._every_submission:
            first = self._every_submission[first.continues]
        return [attempt for attempt in self.attempts if attempt.submission >= first.number]

    def apply(self, event: Event) -> None:
        match event:
            case Submission():
                self._add_submission(event)
            case events.Queued():
                self._learn_job_id(event.submission, event.job_id)
            case events.Withdrawn():
                self._withdraw(event.submission)
            case DeclaredEnd():
                self._declare(event.submission, event)
            case events.FollowerAdded():
                self.followers.add(event.run)
            case events.Request():
                self.requests[event.id] = event
            case events.Answer():
                self.answers[event.id] = event
            case events.Note():
                self._notes[event.time, event.text] = None
            case Attempt() | events.AttemptEnded() | events.DeadlineKnown() | events.Interruption():
                self._apply_to_attempts(event)
            case _:
                self._apply_to_saved_work(event)
                self._apply_to_session(event)

    def _add_submission(self, submission: Submission) -> None:
        submission.job_id = self._job_ids.get(submission.number)
        self._every_submission[submission.number] = submission
        self.highest_submission = max(self.highest_submission, submission.number)
        self._leave_out_withdrawn()

    def _learn_job_id(self, number: int, job_id: str | None) -> None:
        self._job_ids[number] = job_id
        if number in self._every_submission:
            self._every_submission[number].job_id = job_id

    def _is_withdrawn(self, number: int) -> bool:
        """Return False once it has an attempt, which shows that the scheduler took the job and its reply was lost."""
        return number in self._withdrawn and all(attempt.submission != number for attempt in self.attempts)

    def _leave_out_withdrawn(self) -> None:
        standing = {number: each for number, each in self._every_submission.items() if not self._is_withdrawn(number)}
        # If all are withdrawn the first stays, so that the run always has one.
        self.submissions = standing or dict(list(self._every_submission.items())[:1])

    def _withdraw(self, number: int) -> None:
        if number in self._withdrawn:
            return
        self._withdrawn.add(number)
        self._leave_out_withdrawn()
        if (end := self._declared_ends.get(number)) and end.by_user and self.submission.number < number:
            self._declare(self.submission.number, end)  # the user meant the run, whichever job it has

    def _declare(self, number: int, end: DeclaredEnd) -> None:
        earlier = self._declared_ends.get(number)
        if earlier is None or _precedence(end) > _precedence(earlier):
            self._declared_ends[number] = end
            self._notes[end.time, f"{end.state}: {end.reason}"] = None

    def _apply_to_attempts(self, event: Event) -> None:
        match event:
            case Attempt() if not self.attempts or self.attempts[-1].token != event.token:
                self.attempts.append(event)
                self._learn_job_id(event.submission, event.job_id)
                self._leave_out_withdrawn()
            case events.DeadlineKnown() if self.attempts:
                self.attempts[-1].deadline = event.deadline
            case events.Interruption() if self.attempts:
                self.attempts[-1].interrupted = event.cause
            case events.AttemptEnded():
                for attempt in self.attempts:
                    if attempt.number == event.attempt:
                        attempt.ended = event
                if event.has_saved:
                    self.attempts_that_saved.add(event.attempt)

    def _apply_to_saved_work(self, event: Event) -> None:
        match event:
            case events.SavingEnabled():
                self._can_save = True
            case Checkpoint() if event != self._dropped.get(event.name):
                self.checkpoints[event.name] = event
                self.outdated.update(event.outdates)
                self.attempts_that_saved.add(event.attempt)
                self.longest_save = max(self.longest_save, event.seconds)
            case events.CheckpointDropped(checkpoint=name) if name in self.checkpoints:
                self._dropped[name] = self.checkpoints.pop(name)
            case events.NextBatch():
                self.next_batches[event.checkpoint, event.rank] = event.digest
            case events.ResultSaved():
                self.result = event.name
            case events.BestCheckpoint():
                self.best_checkpoint = event.path
            case events.LayersSaved():
                self.has_saved_layers = True
            case events.VariablesKept():
                self.kept_variables = event.names
            case events.TrialModel():
                self.trial_model = event
            case events.Memo():
                self.memos[event.key] = event.value

    def _apply_to_session(self, event: Event) -> None:
        session = self.session
        match event:
            case events.RunHandedIn() if session.queue[-1:] != [(event.run, event.submission)]:
                session.queue.append((event.run, event.submission))
                session.abandoned.discard(event.run)
            case events.RunAbandoned():
                session.abandoned.add(event.run)
            case events.SessionClosed():
                session.closed_because = session.closed_because or event.reason
            case events.SessionActivity():
                session.activity = event
            case events.SessionAddress():
                session.address = event
            case events.SessionCapacity():
                session.capacity = event
            case events.SessionSecrets():
                session.secret_tags = event.tags
