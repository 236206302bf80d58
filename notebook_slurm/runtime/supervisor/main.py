"""Each task's first process. It owns the signals, forks the worker, and outlives it to tell how it ended."""

import os
import select
import shutil
import signal
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

from notebook_slurm.lifecycle import messages
from notebook_slurm.lifecycle.messages import Role, ToSupervisor, ToWorker
from notebook_slurm.runtime import log_streams
from notebook_slurm.runtime.journal import Journal
from notebook_slurm.runtime.supervisor import metering, opening, orphans, package_copy
from notebook_slurm.runtime.supervisor.postmortem import Postmortem
from notebook_slurm.runtime.supervisor.stacks import Stacks
from notebook_slurm.runtime.task import Task, package_copy_folder, run_folder, scratch_folder
from notebook_slurm.runtime.wire import Wire, connect_to_leader
from notebook_slurm.runtime.worker.main import run_worker
from notebook_slurm.store.files.patience import FULL_DISK, SERVER_FAULTS, patiently
from notebook_slurm.store.history import StoredHistory

_TICK_SECONDS = 0.2
_RELAYED = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)


def main(run_path: str, submission: int, task_in_session: Task | None = None) -> int:
    """Run one task, and return its exit status.

    As `os.fork` does, this returns in two processes: in the supervisor, and in the worker that it forks.
    """
    folder, faults = run_folder(run_path), SERVER_FAULTS | FULL_DISK
    history = patiently(lambda: StoredHistory(folder), only=faults, should_give_up=opening.is_being_ended)
    if submission not in history.submissions:  # Slurm took the job after it had seemed to refuse it
        return 0
    task = task_in_session or Task.of_this_process(history.submissions[submission].local)
    log = folder.log(task.rank)
    patiently(lambda: log_streams.write_output_to(log), only=faults, should_give_up=opening.is_being_ended)

    opening.await_other_runs(history, submission)
    journal, ports = Journal(history), None
    if task.rank == 0:
        ports = opening.open_attempt(journal, task, submission)
    if not (ports if task.rank == 0 else opening.await_attempt(history, task, submission)):
        return 0

    attempt = history.attempts[-1]
    orphans.adopt()
    package_copy.announce(copy_folder := package_copy_folder(attempt, task))
    # The worker is forked first, since someone waits for it. Its leader's port is listening already.
    wire = connect_to_leader(attempt, Role.SUPERVISOR, task.rank, ToSupervisor)
    workers_wire = connect_to_leader(attempt, Role.WORKER, task.rank, ToWorker)
    postmortem, stacks = Postmortem(folder), Stacks(folder)
    if (worker_pid := os.fork()) == 0:
        for inherited in (wire.socket, *(ports or ())):
            inherited.close()
        stacks.arm()
        postmortem.arm()
        return run_worker(history, task, workers_wire)
    workers_wire.socket.close()
    leader_pid = os.fork() if ports else None
    if ports and leader_pid == 0:
        wire.socket.close()
        _lead(journal, ports)
    for port in ports or ():
        port.close()
    metering.measure_task(wire, history.submission, task)
    try:
        with package_copy.kept(copy_folder, is_wanted=task.local_rank == 0):
            return Supervisor(wire, worker_pid, leader_pid, postmortem, stacks, log).run()
    finally:
        shutil.rmtree(scratch_folder(attempt, task), ignore_errors=True)


def _lead(journal: Journal, ports: opening.Ports) -> None:
    try:
        from notebook_slurm.runtime.leader.main import LeaderProcess

        LeaderProcess(journal, ports.leader).run()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


class Supervisor:
    def __init__(
        self,
        wire: Wire[ToSupervisor],
        worker_pid: int,
        leader_pid: int | None,
        postmortem: Postmortem,
        stacks: Stacks,
        log: Path,
    ):
        self._wire = wire
        self._worker_pid: int | None = worker_pid
        self._leader_pid = leader_pid
        self._postmortem = postmortem
        self._stacks = stacks
        self._log = log
        self._log_size = 0

    def run(self) -> int:
        signals, wakeup = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(wakeup)
        for number in (*_RELAYED, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _RELAYED)
        try:
            while self._wire.is_open:
                self._reap()
                self._publish_log()
                ready, _, _ = select.select([signals, self._wire.socket.fileno()], [], [], _TICK_SECONDS)
                for number in map(signal.Signals, os.read(signals, 64) if signals in ready else b""):
                    if number in _RELAYED:
                        self._wire.send(messages.Signalled(messages.Signal(number.name.removeprefix("SIG"))))
                for message in self._wire.receive() if self._wire.socket.fileno() in ready else []:
                    match message:
                        case messages.Exit(status):
                            return status
                        case messages.TakeStacks(request):
                            threading.Thread(target=self._send_stacks, args=[request], daemon=True).start()
                        case messages.Kill():
                            self._kill_work()
            print("[nbslurm] lost the connection to rank 0", file=sys.stderr)
            return 1
        finally:
            signal.pthread_sigmask(signal.SIG_BLOCK, _RELAYED)
            self._kill_work()

    def _send_stacks(self, request: str) -> None:
        pid = self._worker_pid
        self._wire.send(messages.Stacks(request, self._stacks.take(pid) if pid else ""))

    def _reap(self) -> None:
        with suppress(ChildProcessError):  # there are no children left
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == self._worker_pid:
                    self._worker_pid = None
                    self._kill_work()
                    self._publish_log()
                    code = os.waitstatus_to_exitcode(child[1])
                    self._wire.send(messages.WorkerExited(code, self._postmortem.explain(code)))

    def _kill_work(self) -> None:
        orphans.kill_all(but=self._leader_pid)

    def _publish_log(self) -> None:
        """NFS sends written data to its server when the file is closed, by anyone on this host."""
        if (size := os.lseek(1, 0, os.SEEK_CUR)) != self._log_size:
            self._log_size = size
            with suppress(OSError):  # the lines then show a little later
                os.close(os.open(self._log, os.O_WRONLY))
