"""The worker's connection to the leader: what a workload asks and tells."""

import os
import queue
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from notebook_slurm.runtime import network
from notebook_slurm.runtime.task import Task, scratch_folder
from notebook_slurm.runtime.wire import Message, Wire
from notebook_slurm.runtime.worker.gates import Gates, Order
from notebook_slurm.store import checkpoints
from notebook_slurm.store.folder import part_of, publish
from notebook_slurm.store.history import History
from notebook_slurm.store.metrics import MetricsWriter

# Carries a user's signal to the main thread, where we see its handler return.
_COURIER = signal.SIGRTMIN + 7
END_OF_LOOP = "end of loop"
SHIELDED = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}

current: "Link | None" = None  # None outside a job, and in processes that the work forks


class Interrupted(BaseException):
    """The work has saved and must not go on."""


class Stopped(BaseException):
    """A cell was asked to stop, and has come to its next fit."""


class Link:
    def __init__(self, history: History, task: Task, wire: Wire) -> None:
        self.history = history
        self.folder = history.folder
        self.options = history.submission.options
        self.attempt = history.attempts[-1]
        self.task = task
        self.rank = task.rank
        self.world_size = history.submission.tasks
        self.attempt_number = self.attempt.number
        self.checkpoint_folder = self.folder.checkpoints
        self.resumes = history.checkpoints[self.attempt.resumes] if self.attempt.resumes else None
        self.resumes_from = checkpoints.location(self.folder, self.resumes) if self.resumes else None
        self.is_resumed = self.resumes is not None
        self.scratch = scratch_folder(self.attempt, task)
        self.shared: dict[str, Any] = {}  # what any rank has shared
        self.asked: queue.SimpleQueue[Message] = queue.SimpleQueue()  # requests that are the workload's to answer
        self.stopped = False
        self.step = 0  # what `job.log` logs at
        self.counts_steps = False  # until a loop does, each `job.log` is a step
        self.send = wire.send
        self._wire = wire
        self._supervisor = os.getppid()
        self._gates = Gates()
        self._verdicts: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._deliveries: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._received: Counter[str] = Counter()
        self._publishing: threading.Thread | None = None

    def own_address(self) -> str:
        """Return this node's address on the network over which the job's nodes reach each other."""
        address = str(self._wire.socket.getsockname()[0])
        if self.history.submission.nodes == 1 or network.is_reachable_from_other_nodes(address):
            return address
        # This is the first node, and only a connection from another can show its address.
        while network.FIRST_NODES_ADDRESS not in self.shared:
            time.sleep(0.01)
        return str(self.shared[network.FIRST_NODES_ADDRESS])

    def start(self) -> None:
        global current
        current = self
        # Started while the signals are blocked, so that they always wake the main thread.
        threading.Thread(target=self._listen, name="link", daemon=True).start()
        self.take_signals()
        signal.signal(_COURIER, self._run_users_handler)
        os.register_at_fork(after_in_child=self._leave)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def take_signals(self) -> None:
        """In a forked child this only makes them harmless."""
        for number in SHIELDED:
            signal.signal(number, self._relay)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def _leave(self) -> None:
        global current
        current = None
        self._wire.socket.close()
        if signal.getsignal(signal.SIGTERM) == self._relay:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a process pool is ended this way

    def _relay(self, number: int, frame: object) -> None:
        if current is self and number != signal.SIGUSR1:
            os.kill(self._supervisor, number)

    def _listen(self) -> None:
        for message in self._wire:
            match message["type"]:
                case "close":
                    self.send("passes", passes=self._gates.close())
                case "open":
                    self._gates.open(message["orders"])
                case "verdict":
                    self._verdicts.put(message["verdict"])
                case "share":
                    self.shared[message["key"]] = message["value"]
                case "ask":
                    self.asked.put(message["request"])
                case "deliver":
                    self._deliver(message)
        os.kill(os.getpid(), signal.SIGKILL)  # with the leader gone, nothing more could be recorded

    def has_users_handler(self, number: int) -> bool:
        handler = signal.getsignal(number)
        return callable(handler) and handler not in (self._relay, signal.default_int_handler)

    def _deliver(self, message: Message) -> None:
        has_handler = self.has_users_handler(signal.Signals["SIG" + message["name"]])
        self.send("delivered", id=message["id"], has_handler=has_handler)
        if has_handler and not message["has_arrived"]:
            self._deliveries.put(message)
            signal.pthread_kill(threading.main_thread().ident or 0, _COURIER)

    def _run_users_handler(self, *_: object) -> None:
        while not self._deliveries.empty():
            message = self._deliveries.get()
            try:
                signal.raise_signal(signal.Signals["SIG" + message["name"]])
            finally:
                self.send("handled", id=message["id"])

    @cached_property
    def metrics(self) -> MetricsWriter:
        """Rank 0's alone."""
        writer = MetricsWriter(self.folder.metrics)
        # Work that saves by itself says at which step it logs, and so overwrites what it does again.
        if self.attempt.number > 1 and "save_signal" not in self.options:
            writer.rewind(self.attempt.resumes_step)
        return writer

    def announce_loop(self) -> None:
        """From here on the work passes points where it can be saved."""
        self.send("looping")

    def share(self, key: str, value: object) -> None:
        self.shared[key] = value
        self.send("share", key=key, value=value)

    def expected_batch(self) -> str | None:
        return self.history.next_batches.get((self.attempt.resumes or "", self.rank))

    def record_next_batch(self, checkpoint: str, digest: str) -> None:
        self.send(
            "record", record={"type": "next_batch", "checkpoint": checkpoint, "rank": self.rank, "digest": digest}
        )

    def recall(self, key: str) -> Any:
        return self.history.memos.get(key)

    def note(self, text: str) -> None:
        self.send("record", record={"type": "note", "text": text})

    def remember(self, key: str, value: object) -> None:
        """For later attempts and the login side, as `History.memos`."""
        self.send("record", record={"type": "memo", "key": key, "value": value})

    def received(self, name: str) -> bool:
        self._received.update(order["name"] for order in self._gates.pass_through("received"))
        return bool(self._received.pop(name, 0))

    def save_order(self) -> Order | None:
        """Called by every rank at each point where the work could be saved."""
        return next(iter(self._gates.pass_through("step")), None)

    def save(self, order: Order, path: Path, write: Callable[[Path], object] | None, **about: Any) -> str:
        """Do this rank's part of a save and return the verdict: "continue", "exit" or "stop".

        `write` fills the file that becomes `path`. It is None on a rank that has no file of its own.
        """
        self.flush()
        part = part_of(path)

        def finish(error: OSError | RuntimeError | None) -> None:
            try:
                if error is None and write is not None:
                    publish(part, path)
                files = checkpoints.sizes(path) if error is None and (write or self.rank == 0) else {}
            except OSError as late:
                error, files = late, {}
            part.unlink(missing_ok=True)
            self.send("saved", order=order, name=path.name, files=files, error=_why(error), about=about)

        error = None
        try:
            if write is not None:
                write(part)
        except (OSError, RuntimeError) as early:
            error = early
        if order["waits"]:
            finish(error)
            return self._verdicts.get()
        # The file is whole in memory, so training need not wait for the disk.
        self._publishing = threading.Thread(target=finish, args=[error], name="publish")
        self._publishing.start()
        return "continue"

    def flush(self) -> None:
        if self._publishing:
            self._publishing.join()
        if "metrics" in vars(self):
            self.metrics.flush()


def _why(error: BaseException | None) -> str | None:
    """torch.save reports a full disk as a RuntimeError of its own, with the real cause behind it."""
    cause = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__context__
    return None if error is None else str(cause or error)
