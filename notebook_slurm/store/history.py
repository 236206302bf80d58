"""A run's two journals, folded into what has happened to it."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from notebook_slurm.store.folder import RunFolder
from notebook_slurm.store.lines import Follower, Record


@dataclass
class Submission:
    """One job handed to Slurm or started locally. A requeue stays within its submission."""

    number: int
    time: float
    options: dict[str, Any]
    host: str
    nodes: int
    tasks: int
    gpus: int
    continues: int | None  # the submission that it took over from with no pause in between
    job_id: str | None = None
    session: str | None = None  # the folder of the session whose job it runs in
    log_starts: list[int] = field(default_factory=list)  # by rank, the size of its log before this job

    @property
    def local(self) -> bool:
        return bool(self.options.get("local"))

    @property
    def cluster(self) -> str | None:
        """The cluster that the job is on, or None for this host's own."""
        return self.options.get("clusters")

    def job_of(self, folder: RunFolder) -> tuple[RunFolder, int]:
        """The folder and the submission that the job belongs to."""
        return (RunFolder(Path(self.session)), 1) if self.session else (folder, self.number)

    def job_key(self, folder: RunFolder) -> Path:
        """What the job is known by in Slurm's queue."""
        return RunFolder.job_script(*self.job_of(folder))

    def job_log(self, folder: RunFolder) -> Path:
        return RunFolder.job_log(*self.job_of(folder))


@dataclass
class Attempt:
    """One start of the job's tasks."""

    number: int
    time: float
    submission: int
    restart: int
    job_id: str
    nodes: str
    address: str
    leader_port: int
    torch_port: int
    token: str
    resumes: str | None  # the checkpoint's name
    resumes_step: int
    deadline: float | None = None
    interrupted: str | None = None  # the cause, from the moment that it is known
    ended: Record | None = None


@dataclass
class Checkpoint:
    name: str
    attempt: int
    step: int
    cause: str
    seconds: float
    files: dict[str, int]  # relative to checkpoints/, with their sizes; rank 0's first
    keep: bool = False
    resumable: bool = True
    loop: int = 0  # which `job.steps` loop, or which of a cell's fits
    replaces: list[str] = field(default_factory=list)  # kept checkpoints that are no longer needed once this one exists


class History:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.spec = folder.read_spec()
        self.submissions: dict[int, Submission] = {}
        self.attempts: list[Attempt] = []
        self.checkpoints: dict[str, Checkpoint] = {}  # those still on disk, oldest first
        self.next_batches: dict[tuple[str, int], str] = {}  # digests, by checkpoint and rank
        self.requests: list[Record] = []
        self.answers: dict[str, Record] = {}
        self.verdicts: dict[int, Record] = {}
        self.turns: list[tuple[Path, int]] = []  # a session's runs and their submissions, in order
        self.followers: set[Path] = set()  # runs that wait for this one
        self.notes: list[tuple[float, str]] = []
        self.memos: dict[str, Any] = {}
        self.attempts_that_saved: set[int] = set()
        self.longest_save = 0.0
        self.highest_submission = 0
        self._journals = [Follower(folder.requests), Follower(folder.events)]
        self._job_ids: dict[int, str] = {}
        self.refresh()

    def refresh(self) -> None:
        for journal in self._journals:
            for record in journal.records():
                with suppress(LookupError, TypeError, AttributeError):  # a damaged record loses only itself
                    self._apply(record)
        for number, submission in self.submissions.items():
            submission.job_id = self._job_ids.get(number)

    def _apply(self, record: Record) -> None:
        fields = {key: value for key, value in record.items() if key != "type"}
        match record["type"]:
            case "submitted":
                self.submissions[record["number"]] = Submission(**fields)
                self.highest_submission = max(self.highest_submission, record["number"])
            case "queued":
                self._job_ids[record["submission"]] = record["job_id"]
            case "withdrawn":
                self.submissions.pop(record["submission"], None)
            case "request":
                self.requests.append(record)
            case "turn":
                self.turns.append((Path(record["run"]), record["submission"]))
            case "follower":
                self.followers.add(Path(record["run"]))
            case "verdict":
                # Several watchers may conclude the same; the user may also cancel what is paused.
                if record["by_user"] or record["submission"] not in self.verdicts:
                    self.verdicts[record["submission"]] = record
                    self.notes.append((record["time"], f"{record['state']}: {record['reason']}"))
            case "started":
                self.attempts.append(Attempt(**fields))
                self._job_ids[record["submission"]] = record["job_id"]
            case "deadline":
                self.attempts[-1].deadline = record["deadline"]
            case "interrupted":
                self.attempts[-1].interrupted = record["cause"]
            case "ended":
                self.attempts[record["attempt"] - 1].ended = record
            case "checkpoint":
                del fields["time"]
                self.checkpoints[record["name"]] = Checkpoint(**fields)
                self.attempts_that_saved.add(record["attempt"])
                self.longest_save = max(self.longest_save, record["seconds"])
            case "next_batch":
                self.next_batches[record["checkpoint"], record["rank"]] = record["digest"]
            case "dropped":
                self.checkpoints.pop(record["checkpoint"], None)
            case "answer":
                self.answers[record["id"]] = record
            case "memo":
                self.memos[record["key"]] = record["value"]
            case "note":
                self.notes.append((record["time"], record["text"]))

    @property
    def submission(self) -> Submission:
        return self.submissions[max(self.submissions)]

    @property
    def attempt(self) -> Attempt | None:
        """The latest attempt of the current submission."""
        if self.attempts and self.attempts[-1].submission == self.submission.number:
            return self.attempts[-1]
        return None

    @property
    def verdict(self) -> Record | None:
        """How the login side ended the current submission, or saw it end."""
        submission = self.submission
        # A cancel can cross with the job submitting its own successor.
        crossed = self.verdicts.get(submission.continues or 0)
        return crossed if crossed and crossed["by_user"] else self.verdicts.get(submission.number)

    @property
    def can_save(self) -> bool:
        return self.spec.saves or "saves" in self.memos or "save_signal" in self.submission.options

    def settle(self, state: str, reason: str) -> None:
        """End a submission that has no leader to end it."""
        fields = {"submission": self.submission.number, "state": state, "reason": reason}
        with suppress(OSError):
            self.folder.add_request("verdict", **fields, traceback="", by_user=False)

    def attempts_since_resume(self) -> list[Attempt]:
        """The attempts since the user last submitted or resumed the run."""
        first = self.submission
        while first.continues in self.submissions:
            first = self.submissions[first.continues]
        return [attempt for attempt in self.attempts if attempt.submission >= first.number]
