"""The worker's connection to the leader: what a workload asks and tells."""

import os
import queue
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from notebook_slurm.lifecycle import messages
from notebook_slurm.lifecycle.events import Event, Memo, NextBatch, Note, Request
from notebook_slurm.lifecycle.messages import AfterSave, CheckpointDetails, Gate, SaveOrder, ToWorker
from notebook_slurm.lifecycle.states import Cause
from notebook_slurm.runtime import log_streams, network
from notebook_slurm.runtime.task import Task, scratch_folder
from notebook_slurm.runtime.wire import Wire
from notebook_slurm.runtime.worker import displaying
from notebook_slurm.runtime.worker.gates import Gates
from notebook_slurm.store import checkpoints
from notebook_slurm.store.files.patience import PATIENCE_SECONDS, patiently, storage_error_behind
from notebook_slurm.store.folder import part_of, publish
from notebook_slurm.store.history import StoredHistory
from notebook_slurm.store.metrics import MetricsWriter, Progress

# Carries a user's signal to the main thread, where we see its handler return.
_RUN_HANDLER = signal.SIGRTMIN + 7
_LONGEST_NOTE = 10_000
SHIELDED = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}

current: "Link | None" = None  # None outside a job, and in processes that the work forks


class Interrupted(BaseException):
    """The work has saved and must not go on."""


class Stopped(BaseException):
    """A cell was asked to stop, and has come to its next fit."""


class Link:
    """What a workload knows of its attempt, and its way to save, to log and to reach the leader."""

    def __init__(self, history: StoredHistory, task: Task, wire: Wire[ToWorker]) -> None:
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
        self.shared: dict[str, str] = {}  # what any rank has shared
        self.requests: queue.SimpleQueue[Request] = queue.SimpleQueue()  # those that are the workload's to answer
        self.relayed: queue.SimpleQueue[bytes] = queue.SimpleQueue()  # what other workers have sent to this one
        self.stopped = False
        # True while code between two job.steps loops runs again with weights that it did not see the first time.
        self.shows_later_state = False
        self.counts_steps = False  # until a loop does, each `job.log` is a step
        self.send = wire.send
        self._wire = wire
        self._supervisor = os.getppid()
        self._gates = Gates()
        self._after_save: queue.SimpleQueue[AfterSave] = queue.SimpleQueue()
        self._deliveries: queue.SimpleQueue[messages.Deliver] = queue.SimpleQueue()
        self._received: Counter[str] = Counter()
        self._publishing: threading.Thread | None = None
        self._give_up_at: float | None = None  # set while a result waits for the storage

    def own_address(self) -> str:
        """Return this node's address on the network over which the job's nodes reach each other."""
        address = str(self._wire.socket.getsockname()[0])
        if self.history.submission.nodes == 1 or network.is_reachable_from_other_nodes(address):
            return address
        # This is the first node, and only a connection from another can show its address.
        while network.FIRST_NODES_ADDRESS not in self.shared:
            time.sleep(0.01)
        return self.shared[network.FIRST_NODES_ADDRESS]

    def start(self) -> None:
        global current
        current = self
        # Started while the signals are blocked, so that they always wake the main thread.
        threading.Thread(target=self._listen, name="link", daemon=True).start()
        self.take_signals()
        signal.signal(_RUN_HANDLER, self._run_users_handler)
        os.register_at_fork(after_in_child=self._leave)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def take_signals(self) -> None:
        """Have the signals passed on to the supervisor. In a forked child this only makes them harmless."""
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
            match message:
                case messages.CloseGates():
                    self.send(messages.GatesClosed(self._gates.close()))
                case messages.OpenGates(orders):
                    self._gates.open(orders)
                case messages.GoOn(how):
                    self._after_save.put(how)
                case messages.Share(key, value):
                    self.shared[key] = value
                case messages.Ask(request):
                    self.requests.put(request)
                case messages.Relay(_, body):
                    self.relayed.put(body)
                case messages.Deliver():
                    self._deliver(message)
        os.kill(os.getpid(), signal.SIGKILL)  # with the leader gone, nothing more could be recorded

    def has_users_handler(self, number: int) -> bool:
        handler = signal.getsignal(number)
        return callable(handler) and handler not in (self._relay, signal.default_int_handler)

    def _deliver(self, message: messages.Deliver) -> None:
        has_handler = self.has_users_handler(signal.Signals["SIG" + message.name])
        self.send(messages.Delivered(message.id, has_handler))
        if has_handler and not message.has_arrived:
            self._deliveries.put(message)
            signal.pthread_kill(threading.main_thread().ident or 0, _RUN_HANDLER)

    def _run_users_handler(self, *_: object) -> None:
        while not self._deliveries.empty():
            message = self._deliveries.get()
            try:
                signal.raise_signal(signal.Signals["SIG" + message.name])
            finally:
                self.send(messages.Handled(message.id))

    @cached_property
    def step(self) -> int:
        """The step at which `job.log` logs. Work that saves by itself goes on from where its last attempt got to."""
        if self.attempt.number == 1 or not self.history.submission.save_signal:
            return 0
        patiently((progress := Progress(self.folder.metrics)).refresh)
        return progress.step

    @cached_property
    def metrics(self) -> MetricsWriter:
        """The writer of the run's metrics, which only rank 0 uses."""
        writer = MetricsWriter(self.folder.metrics, self.note)
        # Where work that saves by itself goes on from is not known, so nothing of its earlier attempts is dropped.
        if self.attempt.number > 1 and not self.history.submission.save_signal:
            writer.rewind(self.attempt.resumes_step)
        return writer

    def announce_loop(self) -> None:
        """Tell the leader that from here on the work passes points where it can be saved."""
        self.send(messages.LoopBegan())

    def share(self, key: str, value: str) -> None:
        """Put a value into `shared` on every rank."""
        self.shared[key] = value
        self.send(messages.Share(key, value))

    def record(self, event: Event) -> None:
        """Have the leader add an event to the run's history."""
        self.send(messages.Report(event))

    def note(self, text: str) -> None:
        self.record(Note(text[:_LONGEST_NOTE]))

    def remember(self, key: str, value: object) -> None:
        """Keep a value that JSON can hold, for `recall` in later attempts."""
        self.record(Memo(key, value))

    def recall(self, key: str) -> Any:
        return self.history.memos.get(key)

    def expected_batch(self) -> str | None:
        """Return the hash of the batch that should follow the resumed checkpoint on this rank, if it is known."""
        return self.history.next_batches.get((self.attempt.resumes or "", self.rank))

    def record_next_batch(self, checkpoint: str, digest: str) -> None:
        self.record(NextBatch(checkpoint, self.rank, digest))

    def received(self, name: str) -> bool:
        self._received.update(str(order.signal) for order in self._gates.pass_through(Gate.RECEIVED))
        return bool(self._received.pop(name, 0))

    def save_order(self) -> SaveOrder | None:
        """Return the order to save, if one is due. Every rank calls this at each point where it could be saved."""
        due = self._gates.pass_through(Gate.STEP)
        return due[0].save if due else None

    def save_result(self, write: Callable[[], object]) -> None:
        """Call `write` until the storage takes what it writes. All the work is done, so it is worth waiting for."""

        def begin_waiting(error: OSError) -> None:
            self._give_up_at = time.monotonic() + PATIENCE_SECONDS
            self.note(f"waiting to save the result: {error}")

        patiently(write, on_first_failure=begin_waiting)
        self._give_up_at = None

    def save(
        self, order: SaveOrder, path: Path, write: Callable[[Path], object] | None, details: CheckpointDetails
    ) -> AfterSave:
        """Do this rank's part of a save, and return what the work is to do next.

        `write` fills the file that becomes `path`. It is None on a rank that has no file of its own.
        """
        self.flush()
        part, files = part_of(path), {}

        def write_part() -> None:
            if write is not None:
                path.parent.mkdir(exist_ok=True)  # a purge takes an empty folder
                write(part)

        def publish_part() -> None:
            if write is not None:
                publish(part, path)
            if write is not None or self.rank == 0:
                files.update(checkpoints.sizes(path))

        def write_and_publish() -> None:
            write_part()
            publish_part()

        def report(error: str | None) -> None:
            with suppress(OSError):  # the leader removes what is left at the end of the attempt
                part.unlink(missing_ok=True)
            self.send(messages.PartSaved(order, path.name, files, error, details))

        if order.cause is Cause.RESULT:
            report(_error_of(lambda: self.save_result(write_and_publish)))
            return AfterSave.CONTINUE
        error = _error_of(write_part)
        if order.is_last:
            report(error or _error_of(publish_part))
            return self._after_save.get()
        # The file is whole in memory, so training need not wait for the disk.
        self._publishing = threading.Thread(target=lambda: report(error or _error_of(publish_part)), name="publish")
        self._publishing.start()
        return AfterSave.CONTINUE

    def flush(self) -> None:
        if self._publishing:
            self._publishing.join()
        if "metrics" in vars(self):
            self.metrics.flush()

    def finish(self) -> None:
        """Write all that is left before the worker exits, waiting for the storage if need be."""
        self.flush()
        give_up_at = self._give_up_at or time.monotonic() + PATIENCE_SECONDS
        flushes = {"printed lines": log_streams.flush, "displayed outputs": displaying.flush}
        if "metrics" in vars(self):
            flushes["metrics"] = self.metrics.flush
        while unwritten := [what for what, flush in flushes.items() if not flush()]:
            if time.monotonic() > give_up_at:
                self.note(f"the last {' and '.join(unwritten)} are lost, because they could not be written")
                return
            time.sleep(0.5)


def _error_of(write: Callable[[], object]) -> str | None:
    """Call `write`, and return why it failed if it did. torch.save reports a full disk as a RuntimeError."""
    try:
        write()
    except (OSError, RuntimeError) as error:
        return str(storage_error_behind(error) or error) or type(error).__name__
    return None
