"""A session's worker. That of the first node takes the runs in order, and every node's starts its part of them."""

import os
import queue
import signal
import socket
import threading
import time

from notebook_slurm.backends import awaited, session_queue
from notebook_slurm.backends import session as sessions
from notebook_slurm.config import values
from notebook_slurm.lifecycle.events import DeclaredEnd, SessionActivity, SessionAddress, SessionCapacity
from notebook_slurm.lifecycle.messages import Message
from notebook_slurm.lifecycle.states import Cause, State
from notebook_slurm.runtime import network
from notebook_slurm.runtime.task import node_share
from notebook_slurm.runtime.worker.link import Link
from notebook_slurm.store import last_words
from notebook_slurm.workloads.session import messages
from notebook_slurm.workloads.session.node import Node

_POLL_SECONDS = 0.5  # where no datagram gets through to wake it
QueuedRun = tuple[str, int]  # its folder and its submission


class Dispatcher:
    """Runs on the first node. It reads the session's queue, starts one run at a time, and ends the session."""

    def __init__(self, link: Link, node: Node) -> None:
        self._link, self._node, self._history = link, node, link.history
        self._busy_nodes = set(range(link.world_size))
        self._is_warm = False
        self._taken = 0  # how many of the queue's runs it has seen
        self._waiting: list[QueuedRun] = []
        self._running: QueuedRun | None = None
        self._idle_since = time.time()
        self._idle_seconds = values.seconds(link.options["idle_timeout"])
        self._close_because: str | None = None  # until that is recorded
        self._ending_signal: int | None = None  # what its run is to get, once the session is ending
        self._activity: SessionActivity | None = None
        self._has_storage_fault = False
        threading.Thread(target=self._wake_on_datagrams, daemon=True).start()

    def _wake_on_datagrams(self) -> None:
        """A datagram only makes it look at its folder sooner, so it need not matter who sent it."""
        is_local = self._history.submission.local
        address = network.LOOPBACK if is_local else socket.gethostname()
        try:
            with socket.socket(type=socket.SOCK_DGRAM) as receiver:
                receiver.bind((address if is_local else "", 0))
                if network.is_reachable_from_other_nodes(address):
                    address = socket.gethostbyname(address)  # which saves the sender from looking it up
                self._link.record(SessionAddress(address, receiver.getsockname()[1]))
                while True:
                    receiver.recv(1)
                    self._node.inbox.put(messages.LookAtQueue())
                    time.sleep(0.02)
        except OSError as error:
            self._link.note(f"runs may wait {_POLL_SECONDS} s to start, as the session cannot be woken: {error}")

    def hear(self, message: Message) -> None:
        match message:
            case messages.NodeIsFree(rank):
                self._busy_nodes.discard(rank)
            case messages.Signalled(number):
                if number == signal.SIGUSR2:
                    self._close_because = "its time limit is near"
                elif self._history.submission.local:  # where nothing else would say why
                    self._close_because = "SIGTERM"
                self._end(number)
            case messages.RunStarted() if self._ending_signal:
                self._end(self._ending_signal)

    def _end(self, number: int) -> None:
        """Send the running run the signal that ends it. Once that has been SIGTERM, it stays SIGTERM."""
        self._ending_signal = signal.SIGTERM if self._ending_signal == signal.SIGTERM else number
        self._node.tell(None, messages.SignalRun(self._ending_signal))

    def _start_next(self) -> None:
        for queued in list(self._waiting):
            history = session_queue.still_waiting(*queued)
            if history is None:
                self._waiting.remove(queued)
            elif history.attempt:  # it was running when this session's last attempt was lost
                if session_queue.hand_over(*queued, may_try_again=True):
                    self._waiting.remove(queued)
            elif not awaited.blocker_of(history):
                self._waiting.remove(queued)
                submission = history.submission
                self._running, self._busy_nodes = queued, set(range(submission.nodes))
                nodes = socket.gethostname() if submission.nodes == 1 else self._link.task.nodes
                start = messages.StartRun(*queued, submission.tasks // submission.nodes, nodes)
                self._node.tell(sorted(self._busy_nodes), start)
                return

    def _fail_if_unended(self, queued: QueuedRun) -> None:
        """The run's processes are gone. If they did not record how it ended, nobody else will."""
        if (history := session_queue.still_waiting(*queued)) and not (history.attempt and history.attempt.ended):
            why = last_words.find("", last_words.of_ranks(history), has_begun=True)
            reason = f"its processes died: {why}" if why else "its processes were killed without a word"
            history.folder.add_request(DeclaredEnd(queued[1], State.FAILED, reason, False, cause=Cause.JOB_DIED))

    def _report_activity(self) -> None:
        running = os.path.basename(self._running[0]) if self._running else None
        frees_at = self._idle_since + self._idle_seconds if self._idle_seconds and not running else None
        activity = SessionActivity(self._link.attempt_number, running, len(self._waiting), frees_at)
        if activity != self._activity and self._is_warm:
            self._activity = activity
            self._link.record(activity)

    def _hand_over_waiting_runs(self) -> None:
        if self._waiting and sessions.why_ending(self._history) is Cause.CANCELLED:
            self._waiting = []
        for queued in list(self._waiting):
            if not session_queue.hand_over(*queued, may_try_again=True):
                return
            self._waiting.remove(queued)

    def _advance(self) -> bool:
        history = self._history
        if self._close_because:
            sessions.close(history, self._close_because)
            self._close_because = None
        if not self._busy_nodes and (self._running or not self._is_warm):
            if self._running:
                self._fail_if_unended(self._running)
            self._running, self._is_warm, self._idle_since = None, True, time.time()
        history.refresh()
        self._waiting += history.session.queue[self._taken :]
        self._taken = len(history.session.queue)
        if self._running and self._running[0] in history.session.abandoned:
            self._node.tell(None, messages.SignalRun(signal.SIGKILL))  # it has nowhere to save to
            history.session.abandoned.discard(self._running[0])
        if history.session.closed_because and self._ending_signal is None:
            self._end(signal.SIGTERM)
        if self._ending_signal:
            self._hand_over_waiting_runs()
            return self._running is not None or bool(self._waiting)
        if not self._busy_nodes:
            self._start_next()
        if not self._busy_nodes and 0 < self._idle_seconds < time.time() - self._idle_since:
            sessions.close(history, "it has been idle", unless_more_runs_than=self._taken)
        self._report_activity()
        return True

    def advance(self) -> bool:
        """Do what is due, and return whether the session goes on. After a fault of the storage it tries again."""
        try:
            goes_on = self._advance()
        except OSError as error:
            if not self._has_storage_fault:
                self._link.note(f"the session waits for the storage: {error}")
            self._has_storage_fault = True
            return True
        self._has_storage_fault = False
        return goes_on


def run(link: Link) -> None:
    node = Node(link)
    dispatcher = Dispatcher(link, node) if link.rank == 0 else None
    if dispatcher:
        link.record(SessionCapacity(*node_share(link.history.submission)))
    while True:
        try:
            message = node.inbox.get(timeout=_POLL_SECONDS if dispatcher else None)
        except queue.Empty:
            message = messages.LookAtQueue()
        if isinstance(message, messages.EndSession):
            return
        node.hear(message)
        if dispatcher:
            dispatcher.hear(message)
            if not dispatcher.advance():
                if reason := link.history.session.closed_because:
                    link.note(f"the session frees its nodes: {reason}")
                node.tell(None, messages.EndSession())
                dispatcher = None
