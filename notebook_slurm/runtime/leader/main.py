"""One per attempt, beside rank 0's supervisor. It alone reads requests and decides what the ranks do."""

import functools
import socket
import time
from dataclasses import dataclass

from notebook_slurm.backends.slurm import commands, preemption
from notebook_slurm.config import values
from notebook_slurm.config.options import Options
from notebook_slurm.runtime import network
from notebook_slurm.runtime.hub import Hub
from notebook_slurm.runtime.leader import ending as endings
from notebook_slurm.runtime.leader.clock import Clock, slurm_deadline
from notebook_slurm.runtime.leader.ending import Ending
from notebook_slurm.runtime.leader.journal import Journal
from notebook_slurm.runtime.leader.metering import Meter
from notebook_slurm.runtime.leader.outline_keeper import keep_outlines
from notebook_slurm.runtime.leader.ranks import Ranks
from notebook_slurm.runtime.leader.saving import Save, Saver, SignalSaver, StepSaver
from notebook_slurm.runtime.leader.signals import Delivery, Signals
from notebook_slurm.runtime.supervisor.stacks import StackRequests
from notebook_slurm.runtime.wire import Message
from notebook_slurm.runtime.worker.gates import Rounds
from notebook_slurm.store import last_words
from notebook_slurm.store.lines import Record
from notebook_slurm.store.states import CANNOT_SAVE

POLL_SECONDS = 0.1
JOIN_SECONDS = 300  # for every task to start
LAST_JOIN_SECONDS = 2  # after SIGTERM, which ends the tasks that have not
ECHO_SECONDS = 0.5  # after a failure, for the rank that caused it to be heard
LINGER_SECONDS = 10  # for a worker that is done to exit, and for a node to confirm a kill
CANCEL_SECONDS = 10  # for a cancelled run to save
LOCAL_GRACE_SECONDS = 30  # Slurm's usual time from SIGTERM to SIGKILL

_STRENGTH = ("requeuing", "terminated", "paused", "stopped")
_OUTCOME_OF = {"requeue": "requeuing", "pause": "paused", "stop": "stopped"}


@dataclass
class Intent:
    """The attempt is to end, once the work is saved."""

    outcome: str
    cause: str
    options: Options | None = None
    by_user: bool = False


class Leader:
    def __init__(self, journal: Journal, listener: socket.socket, deadline: float | None) -> None:
        self._journal = journal
        self._history = history = journal.history
        self._attempt = history.attempts[-1]
        self._submission = submission = history.submission
        self._is_session = history.spec.kind == "session"
        self._hub = Hub(listener, self._attempt.token)
        self._ranks = Ranks(submission.tasks, history.spec.kind == "script", names_rank=history.spec.kind != "tune")
        self._rounds = Rounds(self._hub)
        self._signals = Signals(self._hub, self._rounds, is_on_slurm=not submission.local and not submission.session)
        self._steps = StepSaver(journal, self._rounds)
        self._saver: Saver = self._steps
        if "save_signal" in submission.options:
            self._saver = SignalSaver(journal, self._signals, lambda: bool(self._hub.members["worker"]))
        limit = values.seconds(submission.options.get("time", 0))
        local_deadline = self._attempt.time + limit if limit else None
        if not submission.session:
            deadline = local_deadline if submission.local else slurm_deadline(journal)
        self._clock = Clock(journal, deadline)

        self._meter, self._stacks = Meter(journal), StackRequests(journal)
        self._shared: list[Message] = []
        self._requests_read = 0
        self._checkpoint_requests: list[str] = []
        self._ending_requests: list[str] = []
        self._signal_requests: list[tuple[str | None, Delivery]] = []
        self._outside_signal_time = 0.0
        self._intent: Intent | None = None
        self._last_save: Save | None = None  # the one that ends the attempt
        self._warned = False
        self._terminated = False
        self._term_delivery: Delivery | None = None
        self._kill_time: float | None = None
        self._killed_time: float | None = None

    def run(self) -> None:
        keep_outlines(self._history.folder)
        began, polled = time.monotonic(), 0.0
        # A session's leader has no controls to answer, and an idle session should cost next to nothing.
        poll = POLL_SECONDS * (5 if self._is_session else 1)
        while not self._is_over():
            for role, rank, message in self._hub.listen(poll / 2):
                self._hear(role, rank, message)
            if time.monotonic() - polled >= poll:
                polled = time.monotonic()
                self._journal.flush()
            if self._ranks.all_joined:
                self._read_requests()
                self._report_signals()
                self._stacks.tick()
                self._keep_saving()
            elif time.monotonic() - began > (LAST_JOIN_SECONDS if self._terminated else JOIN_SECONDS):
                self._kill_in(0)
            self._enforce_deadlines()
        self._meter.finish()
        status = endings.conclude(self._journal, self._ending())
        self._hub.tell("supervisor", "exit", status=status)

    def _hear(self, role: str, rank: int, message: Message) -> None:
        self._ranks.hear(role, rank, message)
        match message["type"]:
            case "signalled":
                self._signalled(message["name"], rank)
            case "passes":
                self._rounds.answered(rank, message["passes"])
            case "delivered" | "handled":
                self._signals.hear(rank, message)
            case "left" if role == "worker":
                self._rounds.answered(rank, {})
                self._signals.hear(rank, message)
            case "looping" if rank == 0:
                self._clock.restart_interval()
                if not self._history.can_save:
                    self._journal("memo", key="saves", value=True)
            case "share":
                self._share(message)
            case "hello" if role == "supervisor" and rank == self._submission.tasks - 1:  # which is on the last node
                address = self._hub.own_address_for(role, rank)
                self._share({"type": "share", "key": network.FIRST_NODES_ADDRESS, "value": address})
            case "hello" if role == "worker":
                for shared in self._shared:
                    self._hub.tell(role, ranks=[rank], **shared)
            case "usage" | "allocated":
                self._meter.hear(rank, message)
            case "outcome":
                self._meter.hear_of_end(message)
            case "stacks":
                self._stacks.hear(message["id"], rank, message["text"])
            case "relay":
                self._hub.tell("worker", "ask", message["ranks"], request=message["request"])
            case "saved":
                self._steps.saved(rank, message)
            case "record" if message["record"]["type"] == "note":
                self._journal.note(message["record"]["text"])
            case "record":
                self._journal(**message["record"])

    def _share(self, message: Message) -> None:
        self._shared.append(message)
        self._hub.tell("worker", **message)

    def _signalled(self, name: str, rank: int) -> None:
        if name == "USR2":
            self._warned = True
            if self._is_session:  # it passes the warning on to its run
                self._signals.deliver(name, [rank])
        elif name == "USR1":
            self._pass_on_outside_signal(name, rank)
        elif not self._terminated:
            self._terminated = True
            # Asking Slurm can take seconds, so a cause that is not plain from its log is settled after the save.
            logged = commands.cause_in_log(self._job_log())
            self._intend(Intent("terminated", "SIGTERM" if logged in (None, "cancelled") else str(logged)))
            if self._submission.local:
                self._kill_in(LOCAL_GRACE_SECONDS)

    def _slurms_cause(self) -> str | None:
        if self._submission.session:
            return endings.cause_in_session(self._history)
        if self._submission.local:
            return "time limit" if time.time() > (self._attempt.deadline or float("inf")) - 1 else None
        return preemption.cause_of_sigterm(self._attempt.job_id, self._job_log())

    def _job_log(self) -> str:
        return last_words.tail(self._submission.job_log(self._history.folder))

    def _settle_cause(self) -> None:
        intent = self._intent
        if intent and intent.cause == "SIGTERM":
            intent.cause = self._slurms_cause() or "SIGTERM"
        # A site may announce preemption with the signal that otherwise warns of the time limit.
        is_warned_by_slurm = self._warned and not self._submission.local and not self._submission.session
        if (
            intent
            and intent.cause == "time limit"
            and is_warned_by_slurm
            and preemption.is_in_grace_time(self._attempt.job_id)
        ):
            intent.outcome, intent.cause = "terminated", preemption.PREEMPTED

    def _pass_on_outside_signal(self, name: str, rank: int) -> None:
        """From `scancel --signal`, which every task gets."""
        self._signal_requests.append((None, self._signals.deliver_from_slurm(name, [rank])))
        if time.monotonic() - self._outside_signal_time > 1:
            self._outside_signal_time = time.monotonic()
            self._signals.announce(name)

    def _intend(self, intent: Intent) -> None:
        if self._intent is None or _STRENGTH.index(intent.outcome) >= _STRENGTH.index(self._intent.outcome):
            intent.options = intent.options or (self._intent.options if self._intent else None)
            self._intent = intent
            self._journal("interrupted", cause=intent.cause)

    def _read_requests(self) -> None:
        requests = self._history.requests[self._requests_read :]
        self._requests_read += len(requests)
        for request in requests:
            if request["attempt"] == self._attempt.number:
                self._act_on(request)
        if self._history.verdict and self._history.verdict["by_user"]:
            self._kill_in(CANCEL_SECONDS)
            if self._submission.session:  # where no scancel comes
                self._signalled("TERM", 0)

    def _act_on(self, request: Record) -> None:
        action = request["action"]
        if action == "signal":
            ranks = None if request["rank"] is None else [request["rank"]]
            self._signal_requests.append((request["id"], self._signals.deliver(request["name"], ranks)))
            self._signals.announce(request["name"])
        elif action == "stacks":
            self._stacks.begin(request["id"])
            self._hub.tell("supervisor", "stacks", id=request["id"])
        elif action == "stop_trial":
            self._hub.tell("worker", "ask", [0], request=request)
        elif not self._history.can_save:
            self._journal("answer", id=request["id"], error=CANNOT_SAVE)
        elif action == "checkpoint":
            self._checkpoint_requests.append(request["id"])
        else:
            self._ending_requests.append(request["id"])
            self._intend(Intent(_OUTCOME_OF[action], f"{action} asked", request.get("options"), by_user=True))

    def _report_signals(self) -> None:
        for request, delivery in [each for each in self._signal_requests if not each[1].unanswered]:
            self._signal_requests.remove((request, delivery))
            self._journal.note(text := delivery.describe(self._submission.tasks))
            if request:
                self._journal("answer", id=request, value=text)

    def _keep_saving(self) -> None:
        if self._last_save or self._killed_time:
            return
        if not self._history.can_save:
            self._end_unsaved()
            return
        if self._intent is None and (self._warned or self._clock.limit_is_near()):
            self._intend(Intent("requeuing", "time limit"))
        self._saver.tick()
        if (save := self._saver.current) and save.done:
            self._saver.current = None
            self._saved(save)
        elif save is None and (self._intent or self._checkpoint_requests):
            cause = self._intent.cause if self._intent else "checkpoint asked"
            self._saver.begin(Save(cause, self._intent is not None, self._checkpoint_requests))
            self._checkpoint_requests = []
        elif save is None and self._saver is self._steps and self._clock.checkpoint_is_due():
            self._saver.begin(Save("periodic", ends=False))

    def _end_unsaved(self) -> None:
        """Work that cannot save gets SIGTERM as it would without us: its handler runs, or it dies."""
        if self._terminated and self._term_delivery is None:
            self._term_delivery = self._signals.deliver_from_slurm("TERM", ranks=None)
        if self._term_delivery and not self._term_delivery.unanswered and not self._term_delivery.handlers:
            self._kill_in(0)

    def _saved(self, save: Save) -> None:
        self._clock.restart_interval()
        if save.ends:
            self._settle_cause()
        cause = self._intent.cause if save.ends and self._intent else save.cause
        at = cause if save.step is None or self._history.spec.kind == "tune" else f"{cause} at step {save.step:,}"
        if save.error:
            self._journal.note(f"{at}: the save failed ({save.error}); the previous checkpoint stands")
        elif save.needless:
            self._journal.note(f"{cause} before the first step, with nothing to save")
        elif save.cause != "periodic":
            done = "saved in" if save.name else "its handler was given"
            self._journal.note(f"{at}: {done} {save.seconds:.1f} s")
        for request in save.requests:
            error = "the run was interrupted before its first step" if save.needless else save.error
            self._journal("answer", id=request, value=save.name, error=error)
        if not save.ends or self._intent is None:
            return
        can_go_on = not self._terminated and not self._warned and self._history.spec.kind != "tune"
        if save.error and self._intent.by_user and can_go_on:
            self._call_off(f"the save failed ({save.error}), so training goes on")
            return
        self._last_save = save
        self._hub.tell("worker", "verdict", verdict="stop" if self._intent.outcome == "stopped" else "exit")
        if save.name is None and not save.error:
            self._kill_in(0)

    def _call_off(self, why: str) -> None:
        """Ending now would lose the steps since the last checkpoint, and nothing forces it."""
        for request in self._ending_requests:
            self._journal("answer", id=request, error=why)
        self._intent, self._ending_requests = None, []
        self._journal("interrupted", cause=None)
        self._hub.tell("worker", "verdict", verdict="continue")

    def _kill_in(self, seconds: float) -> None:
        self._kill_time = min(self._kill_time or float("inf"), time.monotonic() + seconds)

    def _enforce_deadlines(self) -> None:
        ranks, now = self._ranks.each, time.monotonic()
        saving_by_signal = isinstance(self._saver, SignalSaver) and self._saver.may_be_saving
        if (self._ranks.failed_at and not saving_by_signal) or any(rank.lost for rank in ranks):
            self._kill_in(ECHO_SECONDS)
        if all(rank.outcome for rank in ranks) and self._history.spec.kind != "script":
            # A sweep has written all it has, and Ray is slow and loud to shut down.
            self._kill_in(0 if self._history.spec.kind == "tune" else LINGER_SECONDS)
        if self._kill_time and now >= self._kill_time and self._killed_time is None:
            self._killed_time = now
            for rank in ranks:
                rank.killed = rank.exit is None
            self._hub.tell("supervisor", "kill")

    def _is_over(self) -> bool:
        ranks = self._ranks.each
        if self._killed_time is None:
            return all(rank.gone for rank in ranks)
        silent = [rank for rank in ranks if rank.joined and not rank.gone and not rank.lost]
        return not silent or time.monotonic() - self._killed_time > LINGER_SECONDS

    def _ending(self) -> Ending:
        ranks, intent, ending = self._ranks, self._intent, functools.partial(Ending, self._attempt.number)
        # Work that was told to save or to end may exit in any way it likes; that is not finishing.
        told = isinstance(self._saver, SignalSaver) and self._saver.may_be_saving
        told = told or bool(self._term_delivery and self._term_delivery.handlers)
        # Where Slurm signals every process, a handler can end the work before the leader has heard of it.
        told = told or (
            self._terminated and ranks.all_returned and ranks.may_have_handled_sigterm and not self._is_session
        )
        if ranks.all_returned and not told and self._last_save is None:
            return ending("completed")
        if intent and (self._terminated or told or self._last_save):
            if self._last_save is None:
                self._settle_cause()
            if self._terminated and self._last_save is None and not told:
                self._journal.note(f"{intent.cause}: ended without a new checkpoint")
            if intent.outcome == "stopped" and (failure := ranks.first_failure()) and not told:
                return ending("failed", "", *failure)
            return ending(intent.outcome, intent.cause, intent.cause, options=intent.options)
        if told:
            return ending("requeuing", "checkpoint asked", "it exited after saving")
        if missing := [number for number, rank in enumerate(ranks.each) if not rank.joined]:
            printed = last_words.of_ranks(self._history)[missing[0]]
            why = last_words.find(commands.of_last_start(self._job_log()), [printed], has_begun=False)
            guess = f"can its node see {self._history.folder.path}?"
            return ending("failed", reason=f"rank {missing[0]} never started: {why or guess}")
        if lost := [rank.host for rank in ranks.each if rank.exit is None]:
            self._journal.note(f"lost contact with {lost[0]}")
            return ending("requeuing", "node failure", f"lost contact with {lost[0]}")
        if failure := ranks.first_failure():
            return ending("failed", "", *failure)
        return ending("terminated", "cancelled", "cancelled")
