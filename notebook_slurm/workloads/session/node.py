"""One node of a session. It keeps the warm process, and has that start this node's tasks of each run."""

import gc
import os
import pickle
import queue
import signal
import socket
import threading
from contextlib import suppress
from multiprocessing import Pipe

from notebook_slurm.lifecycle.messages import Message, Relay
from notebook_slurm.runtime.worker.failures import ExplainedFailure
from notebook_slurm.runtime.worker.link import Link
from notebook_slurm.workloads.session import messages, warm


class Node:
    def __init__(self, link: Link) -> None:
        self.inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()  # whatever happens arrives here
        self._link = link
        self._pids: list[int] = []
        self._libraries: list[str] = list(link.options["preload"])
        self._start_warm_process()
        gc.enable()
        for number in (signal.SIGTERM, signal.SIGUSR2):
            signal.signal(number, lambda number, _: self.inbox.put(messages.Signalled(number)))
        threading.Thread(target=self._listen_to_other_nodes, daemon=True).start()

    def _start_warm_process(self) -> None:
        self._pipe, theirs = Pipe()
        if os.fork() == 0:
            self._pipe.close()
            warm.serve(theirs, self._link.history, self._link.task, self._libraries)
        theirs.close()
        threading.Thread(target=self._listen_to_warm_process, daemon=True).start()

    def tell(self, ranks: list[int] | None, message: messages.BetweenNodes) -> None:
        """Send a message to the nodes of these ranks, or to all."""
        if self._link.world_size == 1:
            self.inbox.put(message)
        else:
            self._link.send(Relay(ranks, pickle.dumps(message)))

    def _listen_to_other_nodes(self) -> None:
        while True:
            self.inbox.put(pickle.loads(self._link.relayed.get()))

    def _listen_to_warm_process(self) -> None:
        try:
            while True:
                self.inbox.put(message := self._pipe.recv())
                if isinstance(message, messages.ImportStartsGpu):
                    return
        except (EOFError, OSError):
            self.inbox.put(messages.WarmProcessDied())

    def hear(self, message: Message) -> None:
        match message:
            case messages.StartRun():
                self._pipe.send(message)
            case messages.TasksStarted(pids):
                self._pids = pids
                self.tell([0], messages.RunStarted())
            case messages.Ready():
                self._pids = []
                self.tell([0], messages.NodeIsFree(self._link.rank))
            case messages.SignalRun(number):
                for pid in self._pids:
                    with suppress(ProcessLookupError):  # that task has ended
                        os.kill(pid, number)
            case messages.ImportStartsGpu(library):
                self._do_without(library)
            case messages.WarmProcessDied():
                host = socket.gethostname()
                raise ExplainedFailure(f"the process that holds the libraries died on {host}; see the log")

    def _do_without(self, library: str) -> None:
        why = f"importing {library} starts the GPU's driver, which the runs' forks could not use"
        if library not in self._libraries:
            raise ExplainedFailure(f"{why}, so there can be no session in this environment")
        self._libraries.remove(library)
        if self._link.rank == 0:
            self._link.note(f"{why}, so each run imports it for itself")
        self._start_warm_process()
