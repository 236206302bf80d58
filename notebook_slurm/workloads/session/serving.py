"""A session's worker. The first node's takes the runs in order; every node's starts its part of them."""

import gc
import os
import queue
import signal
import socket
import threading
import time
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from notebook_slurm.backends import followers, session_queue
from notebook_slurm.config import values
from notebook_slurm.runtime import network
from notebook_slurm.runtime.task import node_share
from notebook_slurm.runtime.wire import Message
from notebook_slurm.runtime.worker.link import Link
from notebook_slurm.runtime.worker.main import Failure
from notebook_slurm.store import last_words
from notebook_slurm.workloads.session import warm

_POLL_SECONDS = 0.5  # where the doorbell cannot be reached
Turn = tuple[Path, int]


class Node:
    """Whatever happens arrives in `link.asked`, whether from the leader, a signal or the warm process."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._pids: list[int] = []
        self._libraries: list[str] = list(link.options["preload"])
        self._start_warm_process()
        gc.enable()
        for number in (signal.SIGTERM, signal.SIGUSR2):
            signal.signal(number, lambda number, _: link.asked.put({"what": "signalled", "number": number}))

    def _start_warm_process(self) -> None:
        self._pipe, theirs = Pipe()
        if os.fork() == 0:
            self._pipe.close()
            warm.serve(theirs, self._link.history, self._link.task, self._libraries)
        theirs.close()
        threading.Thread(target=self._listen, daemon=True).start()

    def tell(self, ranks: list[int] | None, what: str, **fields: Any) -> None:
        if self._link.world_size == 1:
            self._link.asked.put({"what": what, **fields})
        else:
            self._link.send("relay", ranks=ranks, request={"what": what, **fields})

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                if isinstance(said := self._pipe.recv(), str):
                    self._link.asked.put({"what": "starts the GPU", "library": said})
                    return
                self._link.asked.put({"what": "warm", "pids": said})
        self._link.asked.put({"what": "lost"})

    def hear(self, message: Message) -> None:
        match message["what"]:
            case "start":
                self._pipe.send(message["run"])
            case "warm" if message["pids"]:
                self._pids = message["pids"]
                self.tell([0], "started")
            case "warm":
                self._pids = []
                self.tell([0], "free", rank=self._link.rank)
            case "pass on":
                for pid in self._pids:
                    with suppress(ProcessLookupError):
                        os.kill(pid, message["number"])
            case "starts the GPU":
                self._do_without(message["library"])
            case "lost":
                raise Failure(f"the process that holds the libraries died on {socket.gethostname()}; see the log", "")

    def _do_without(self, library: str) -> None:
        why = f"importing {library} starts the GPU's driver, which the runs' forks could not use"
        if library not in self._libraries:
            raise Failure(f"{why}, so there can be no session in this environment", "")
        self._libraries.remove(library)
        if self._link.rank == 0:
            self._link.note(f"{why}, so each run imports it for itself")
        self._start_warm_process()


class Head:
    def __init__(self, link: Link, node: Node) -> None:
        self._link, self._node, self._history = link, node, link.history
        self._busy = set(range(link.world_size))
        self._is_warm = False
        self._taken = 0
        self._waiting: list[Turn] = []
        self._running: Turn | None = None
        self._idle_since = time.time()
        self._idle_seconds = values.seconds(link.options["idle_timeout"])
        self._ending: int | None = None  # the signal that its run is to get
        self._said: object = None
        threading.Thread(target=self._answer_the_door, daemon=True).start()

    def _answer_the_door(self) -> None:
        """A datagram only makes it look at its folder sooner, so it need not matter who sent it."""
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as door:
            address = network.LOOPBACK if self._history.submission.local else socket.gethostname()
            door.bind((address if self._history.submission.local else "", 0))
            if network.is_reachable_from_other_nodes(address):
                address = socket.gethostbyname(address)  # which saves whoever rings from looking it up
            self._link.remember("doorbell", [address, door.getsockname()[1]])
            while True:
                door.recv(1)
                self._link.asked.put({"what": "look"})
                time.sleep(0.02)

    def hear(self, message: Message) -> None:
        if message["what"] == "free":
            self._busy.discard(message["rank"])
        elif message["what"] == "signalled":
            if message["number"] == signal.SIGUSR2:
                session_queue.close(self._history, "its time limit is near")
            elif self._history.submission.local:  # where nothing else would say why
                session_queue.close(self._history, "SIGTERM")
            self._end(message["number"])
        elif message["what"] == "started" and self._ending:
            self._end(self._ending)

    def _end(self, number: int) -> None:
        self._ending = signal.SIGTERM if self._ending == signal.SIGTERM else number
        self._node.tell(None, "pass on", number=self._ending)

    def _start_next(self) -> None:
        for turn in list(self._waiting):
            history = session_queue.still_waiting(*turn)
            if history and not history.attempt and followers.awaited(history):
                continue
            self._waiting.remove(turn)
            if history and history.attempt:  # it was running when this session's last attempt was lost
                session_queue.hand_over(*turn)
            elif history:
                self._running, self._busy = turn, set(range(history.submission.nodes))
                per_node = history.submission.tasks // len(self._busy)
                nodes = socket.gethostname() if len(self._busy) == 1 else self._link.task.nodes
                about = {"deadline": self._history.attempts[-1].deadline, "nodes": nodes}
                self._node.tell(sorted(self._busy), "start", run=[str(turn[0]), turn[1], per_node, about])
                return

    def _conclude_run(self, turn: Turn) -> None:
        if (history := session_queue.still_waiting(*turn)) and not (history.attempt and history.attempt.ended):
            why = last_words.find("", last_words.of_ranks(history), has_begun=True)
            history.settle(
                "failed", f"its processes died: {why}" if why else "its processes were killed without a word"
            )

    def _say_how_it_is(self) -> None:
        running = self._running and self._running[0].name
        frees_at = self._idle_since + self._idle_seconds if self._idle_seconds and not running else None
        if (now := (running, len(self._waiting), frees_at)) != self._said and self._is_warm:
            self._said = now
            self._link.remember(
                "activity",
                {"attempt": self._link.attempt_number, "running": running, "waiting": now[1], "frees_at": frees_at},
            )

    def act(self) -> bool:
        """Returns whether the session goes on."""
        history = self._history
        if not self._busy and (self._running or not self._is_warm):
            if self._running:
                self._conclude_run(self._running)
            self._running, self._is_warm, self._idle_since = None, True, time.time()
        history.refresh()
        self._waiting += history.turns[self._taken :]
        self._taken = len(history.turns)
        if "closed" in history.memos and self._ending is None:
            self._end(signal.SIGTERM)
        if self._ending:
            if self._waiting and session_queue.why_ending(history, session_queue.NOTICE_SECONDS) != "cancelled":
                for turn in self._waiting:
                    session_queue.hand_over(*turn)
            self._waiting = []
            return self._running is not None
        if not self._busy:
            self._start_next()
        if not self._busy and 0 < self._idle_seconds < time.time() - self._idle_since:
            session_queue.close(history, "it has been idle", unless_more_turns_than=self._taken)
        self._say_how_it_is()
        return True


def run(link: Link) -> None:
    node = Node(link)
    head = Head(link, node) if link.rank == 0 else None
    if head:
        link.remember("share", node_share(link.history.submission))
    while True:
        try:
            message = link.asked.get(timeout=_POLL_SECONDS if head else None)
        except queue.Empty:
            message = {"what": "look"}
        if message["what"] == "over":
            return
        node.hear(message)
        if head:
            head.hear(message)
            if not head.act():
                if reason := link.history.memos.get("closed"):
                    link.note(f"the session frees its nodes: {reason}")
                node.tell(None, "over")
                head = None
