"""The leader's process, beside rank 0's supervisor. It feeds lifecycle/leader and does the I/O that this asks for."""

import queue
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from notebook_slurm.backends.table import backend_of
from notebook_slurm.config import values
from notebook_slurm.errors import NotebookSlurmError
from notebook_slurm.lifecycle import messages
from notebook_slurm.lifecycle.events import Note
from notebook_slurm.lifecycle.leader import interface
from notebook_slurm.lifecycle.leader.decisions import Leader
from notebook_slurm.lifecycle.leader.interface import Instruction, Setup, Stimulus
from notebook_slurm.lifecycle.messages import Hello, Left, Message, Role, ToLeader
from notebook_slurm.runtime import network
from notebook_slurm.runtime.conclusion import conclude
from notebook_slurm.runtime.hub import Hub
from notebook_slurm.runtime.journal import Journal
from notebook_slurm.runtime.leader.outline_keeper import keep_outlines
from notebook_slurm.runtime.leader.usage_totals import UsageTotals
from notebook_slurm.runtime.wire import Wire
from notebook_slurm.store.history import StoredHistory

_CANCEL_MARK_SECONDS = 2


def _setup(history: StoredHistory, sigterm_follows_cancel: bool) -> Setup:
    submission = history.submission
    return Setup(
        attempt=history.attempts[-1].number,
        tasks=submission.tasks,
        traits=history.traits,
        can_save=history.can_save,
        checkpoints=tuple(history.checkpoints.values()),
        longest_save=history.longest_save,
        checkpoint_every=values.seconds(submission.options["checkpoint_every"]),
        save_signal=submission.save_signal,
        save_grace=values.seconds(submission.options["save_grace"]),
        sigterm_follows_cancel=sigterm_follows_cancel,
    )


class LeaderProcess:
    def __init__(self, journal: Journal, listener: socket.socket) -> None:
        self._journal = journal
        self._history = history = journal.history
        self._attempt = history.attempts[-1]
        self._backend = backend_of(history)
        self._hub: Hub[ToLeader | Hello] = Hub(listener, self._attempt.token, ToLeader | Hello)
        self._leader = Leader(_setup(history, self._backend.sends_sigterm_on_cancel), time.monotonic())
        self._usage = UsageTotals(journal)
        self._answers: queue.SimpleQueue[Stimulus] = queue.SimpleQueue()
        self._requests_read = 0
        self._polled_at = self._looked_for_mark_at = time.monotonic()

    def run(self) -> None:
        keep_outlines(self._history.folder, self._note_from_thread)
        poll_seconds = self._history.traits.poll_seconds
        while not self._leader.is_over:
            for hello, message in self._hub.listen(poll_seconds / 2):
                if isinstance(hello, Hello):
                    self._hear(hello, message)
            if time.monotonic() - self._polled_at >= poll_seconds:
                self._poll()
            self._take_answers()
            self._handle(interface.Tick())
        self._usage.finish()
        ending, remark = self._leader.ending()
        if remark:
            self._journal.note(remark)
        status = conclude(self._journal, self._backend, self._attempt, ending)
        self._tell(Role.SUPERVISOR, messages.Exit(status))

    # Stimuli

    def _handle(self, stimulus: Stimulus) -> None:
        for instruction in self._leader.handle(stimulus, time.monotonic()):
            self._carry_out(instruction)

    def _hear(self, hello: Hello, message: ToLeader | Hello | Left) -> None:
        self._take_answers()
        if isinstance(message, messages.Signalled):
            self._poll()  # the user's cancel is recorded before its SIGTERM is sent
        self._usage.hear(hello.rank, message)
        self._handle(interface.Heard(hello.role, hello.rank, message))
        is_on_last_node = hello.rank == self._backend.submission.tasks - 1
        if isinstance(message, Hello) and hello.role is Role.SUPERVISOR and is_on_last_node:
            [wire] = self._wires(hello.role, [hello.rank])
            address = messages.Share(network.FIRST_NODES_ADDRESS, wire.socket.getsockname()[0])
            self._handle(interface.Heard(hello.role, hello.rank, address))

    def _poll(self) -> None:
        history, self._polled_at = self._history, time.monotonic()
        self._journal.catch_up()
        if self._polled_at - self._looked_for_mark_at > _CANCEL_MARK_SECONDS:
            self._looked_for_mark_at = self._polled_at
            with suppress(OSError):  # the journal has noted the fault, and the mark is looked for again
                history.look_for_cancel_mark()
        if len(history.requests) > self._requests_read:
            for request in list(history.requests.values())[self._requests_read :]:
                self._handle(interface.Requested(request))
            self._requests_read = len(history.requests)
        if history.submission.number != self._attempt.submission:
            self._handle(interface.Superseded())
        elif history.declared_end and history.declared_end.by_user:
            self._handle(interface.EndedByUser())

    def _note_from_thread(self, text: str) -> None:
        self._answers.put(interface.Heard(Role.SUPERVISOR, 0, messages.Report(Note(text))))

    def _take_answers(self) -> None:
        while not self._answers.empty():
            self._handle(self._answers.get())

    # Instructions

    def _carry_out(self, instruction: Instruction) -> None:
        match instruction:
            case interface.Record(event):
                self._journal.record(event)
            case interface.DeleteCheckpointFiles(files):
                self._journal.delete_checkpoint_files(files)
            case interface.Tell(role, message, ranks):
                self._tell(role, message, ranks)
            case interface.PassOnSignal(message, ranks):
                self._tell(Role.WORKER, replace(message, has_arrived=self._signals_reach_workers()), ranks)
            case interface.FindCause(after_sigterm):
                self._ask(lambda: self._find_cause(after_sigterm), interface.CauseFound(after_sigterm, None))
            case interface.FindDeadline():
                self._ask(self._find_deadline, None)

    def _wires(self, role: Role, ranks: list[int] | None) -> list[Wire[ToLeader | Hello]]:
        return [
            wire
            for wire, hello in self._hub.members.items()
            if isinstance(hello, Hello) and hello.role is role and (ranks is None or hello.rank in ranks)
        ]

    def _tell(self, role: Role, message: Message, ranks: list[int] | None = None) -> None:
        for wire in self._wires(role, ranks):
            wire.send(message)

    def _signals_reach_workers(self) -> bool:
        try:
            return self._backend.signals_reach_workers()
        except NotebookSlurmError:
            return False  # a handler that runs twice is better than one that never runs

    def _ask(self, question: Callable[[], Stimulus], if_unanswered: Stimulus | None) -> None:
        """Ask the backend on another thread, so that a controller that is away never holds up the ranks."""

        def ask() -> None:
            answer = if_unanswered
            try:
                with suppress(NotebookSlurmError, OSError):  # the decisions allow for not knowing
                    answer = question()
            finally:
                if answer:
                    self._answers.put(answer)

        threading.Thread(target=ask, name="question", daemon=True).start()

    def _find_cause(self, after_sigterm: bool) -> Stimulus:
        if not after_sigterm:
            return interface.CauseFound(after_sigterm, self._backend.cause_of_warning(self._attempt))
        cause = self._backend.cause_of_sigterm(self._attempt)
        return interface.CauseFound(after_sigterm, cause, self._backend.seconds_to_save(cause))

    def _find_deadline(self) -> Stimulus:
        deadline = self._backend.deadline(self._attempt)
        return interface.DeadlineFound(deadline, None if deadline is None else deadline - time.time())
