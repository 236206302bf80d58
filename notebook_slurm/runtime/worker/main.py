"""The process whose main thread runs the user's work."""

import gc
import importlib
import os
import re
import signal
import sys
import traceback
import types
from contextlib import suppress
from pathlib import Path

from notebook_slurm.runtime import gpus, network
from notebook_slurm.runtime.supervisor import postmortem as postmortems
from notebook_slurm.runtime.supervisor.postmortem import Postmortem
from notebook_slurm.runtime.task import Task, default_environment, torchrun_environment
from notebook_slurm.runtime.wire import Wire
from notebook_slurm.runtime.worker import displaying
from notebook_slurm.runtime.worker.forking import guard_forks
from notebook_slurm.runtime.worker.link import SHIELDED, Interrupted, Link
from notebook_slurm.store.history import History

_WORKLOADS = {
    "fit": "notebook_slurm.workloads.fit",
    "function": "notebook_slurm.workloads.function",
    "tune": "notebook_slurm.workloads.sweep",
    "cell": "notebook_slurm.workloads.cell",
    "session": "notebook_slurm.workloads.session.serving",
    "script": "notebook_slurm.workloads.script",
}
_replaced_main = sys.modules["__main__"]  # still running, so its globals must not be collected


class Failure(Exception):
    """A failure whose cause and traceback come from another process."""


def _stand_apart(task: Task) -> None:
    """In a session, the libraries were imported before this run's environment was set."""
    os.setpgid(0, 0)  # so that a `kill 0` in the work does not reach the session
    with suppress(OSError):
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
        _stand_apart(task)
    if spec.kind != "session" and network.needs_to_name_an_interface(task, history.submission):
        chosen = link.options.get("interface")
        network.name_the_interface(network.address_on(chosen) if chosen else link.own_address(), history.submission)
    chdir = link.options.get("chdir")
    # In a session the setup lines ran long before, so the run's own chdir has the last word.
    from_setup = None if chdir and history.submission.session else task.working_folder
    os.chdir(from_setup or os.path.join(spec.cwd, chdir or ""))
    code_copy.install(history.folder.code, spec.origins, spec.import_paths)
    sys.modules["__main__"] = types.ModuleType("__main__")
    sys.argv = [""]
    shield_loader_workers(SHIELDED)
    guard_forks()
    displaying.capture(history.folder)


def describe(error: BaseException) -> dict[str, str]:
    if isinstance(error, Failure):
        return {"cause": error.args[0], "traceback": error.args[1]}
    described = traceback.TracebackException.from_exception(error)
    described.stack = traceback.StackSummary.from_list(postmortems.without_ours(list(described.stack)))
    # A line that ends in a colon is only a heading.
    cause = re.sub(r":\s*\n\s*", ": ", f"{type(error).__name__}: {error}".removesuffix(": ")).splitlines()[0]
    if isinstance(error, SystemExit):
        cause = f"sys.exit({'' if error.code is None else repr(error.code)}) was called"
    return {"cause": cause[:500], "traceback": "".join(described.format())}


def main(history: History, task: Task, wire: Wire, postmortem: Postmortem) -> int:
    link, pid = Link(history, task, wire), os.getpid()
    postmortem.arm()
    link.start()
    gc.disable()  # until the work is unpacked: a fifth of importing torch is spent looking for garbage
    status, report = 0, {"how": "returned"}
    try:
        _prepare(link)
        importlib.import_module(_WORKLOADS[history.spec.kind]).run(link)
    except Interrupted:
        report = {"how": "interrupted"}
    except BaseException as error:
        if os.getpid() != pid:  # a process that the work forked, on its own way out
            raise
        status, report = 1, {"how": "failed", **describe(error)}
    if os.getpid() == pid:
        link.flush()
        link.send(
            "outcome",
            **report,
            has_used_a_gpu=bool(history.submission.gpus) and gpus.may_have_been_used(),
            handles_sigterm=link.has_users_handler(signal.SIGTERM),
        )
        print(report.get("traceback", ""), end="", file=sys.stderr)
    # Otherwise torch takes the end of its loader workers, at exit, for an error.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    return status
