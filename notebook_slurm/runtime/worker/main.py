"""The process whose main thread runs the user's work."""

import atexit
import gc
import importlib
import os
import signal
import sys
import types
from contextlib import suppress
from pathlib import Path

from notebook_slurm.lifecycle.messages import ToWorker, WorkEnded
from notebook_slurm.private import python
from notebook_slurm.runtime import gpus, network
from notebook_slurm.runtime.task import Task, default_environment, torchrun_environment
from notebook_slurm.runtime.wire import Wire
from notebook_slurm.runtime.worker import displaying, failures, patient_imports
from notebook_slurm.runtime.worker.forking import guard_forks
from notebook_slurm.runtime.worker.link import SHIELDED, Interrupted, Link
from notebook_slurm.store.files.patience import SERVER_FAULTS, patiently
from notebook_slurm.store.history import StoredHistory

_RETURNED_EARLY = (
    "the work returned before it came back to the job.steps loop in which it was saved, so its result would be wrong."
    " The saved end of an earlier loop is gone, and the code after it saw a later state. Submit the work again"
)
_replaced_main = sys.modules["__main__"]  # still running, so its globals must not be collected


def _separate_from_session(task: Task) -> None:
    """Give a run in a session a process group of its own, and the settings that its libraries read too early."""
    os.setpgid(0, 0)  # so that a `kill 0` in the work does not reach the session
    with suppress(OSError):  # some containers do not allow it
        Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, the run goes and the session stays
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if (torch := sys.modules.get("torch")) and threads.isdigit() and 0 < int(threads) < torch.get_num_threads():
        torch.set_num_threads(int(threads))
    if utilities := sys.modules.get("lightning_utilities.core.rank_zero"):
        utilities.rank_zero_only.rank = task.rank


def _prepare(link: Link) -> None:
    from notebook_slurm.payload import code_copy
    from notebook_slurm.private.torch import shield_loader_workers

    history, task, spec = link.history, link.task, link.history.spec
    for name in [name for name in os.environ if name.startswith(("SUBMITIT_", "NBSLURM_"))]:
        del os.environ[name]
    os.environ.update(default_environment(history) | dict(os.environ))
    os.environ.update(torchrun_environment(task, history, history.attempts[-1]))
    if history.submission.session:
        _separate_from_session(task)
    if not history.traits.hosts_runs and network.needs_to_name_an_interface(task, history.submission):
        chosen = link.options.get("interface")
        network.name_the_interface(network.address_on(chosen) if chosen else link.own_address(), history.submission)
    chdir = link.options.get("chdir")
    # In a session the setup lines ran long before, so the run's own chdir has the last word.
    from_setup = None if chdir and history.submission.session else task.working_folder
    patiently(lambda: os.chdir(from_setup or os.path.join(spec.cwd, chdir or "")), only=SERVER_FAULTS)
    code_copy.install(history.folder.code, spec.origins, spec.import_paths)
    patient_imports.install(history.folder.code)
    sys.modules["__main__"] = types.ModuleType("__main__")
    sys.argv = [""]
    shield_loader_workers(SHIELDED)
    guard_forks()
    displaying.capture(history.folder)


def run_worker(history: StoredHistory, task: Task, wire: Wire[ToWorker]) -> int:
    """Run the work, tell the leader how it ended, and return the exit status."""
    link, pid = Link(history, task, wire), os.getpid()
    link.start()
    gc.disable()  # until the work is unpacked: a fifth of importing torch is spent looking for garbage
    failure, was_interrupted = None, False
    try:
        _prepare(link)
        importlib.import_module(history.traits.module).run(link)
        if link.shows_later_state and not link.stopped:
            raise failures.ExplainedFailure(_RETURNED_EARLY)
    except Interrupted:
        was_interrupted = True
    except BaseException as error:
        if os.getpid() != pid:  # a process that the work forked, on its own way out
            raise
        failure = failures.describe(error)
    if os.getpid() == pid:
        # After a last save the job may be about to be killed, and must get to requeue itself.
        if was_interrupted:
            link.flush()
        else:
            link.finish()
        has_used_a_gpu = bool(history.submission.gpus) and gpus.may_have_been_used()
        link.send(WorkEnded(failure, was_interrupted, link.has_users_handler(signal.SIGTERM), has_used_a_gpu))
        if failure:
            print(failure.traceback, end="", file=sys.stderr)
        if not history.submission.session:  # which does this as it ends the fork
            atexit.register(python.flush_open_files)
    # Otherwise torch takes the end of its loader workers, at exit, for an error.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    return int(failure is not None)
