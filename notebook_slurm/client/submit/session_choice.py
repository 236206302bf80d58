"""Whether a run goes to the notebook's session or to the queue."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress

from notebook_slurm.backends import session_queue
from notebook_slurm.client import finding
from notebook_slurm.client.session import Session
from notebook_slurm.client.submit import session_capacity
from notebook_slurm.config import environment, settings
from notebook_slurm.config.layout import plan
from notebook_slurm.config.options import Options
from notebook_slurm.errors import UsageError
from notebook_slurm.store import index
from notebook_slurm.store.folder import RunFolder, Spec
from notebook_slurm.store.history import History

IN_SESSION = "in_session"  # among a run's options, until it is queued


def current() -> Session | None:
    # A run that submitted to its own session would wait for itself.
    if (path := index.session(settings.default_root())) is None or "TORCHELASTIC_RUN_ID" in os.environ:
        return None
    with suppress(UsageError):
        found = finding.attach(finding.open_run(RunFolder(path)))
        if isinstance(found, Session) and found.is_open:
            return found
        print(f"{found.id} has ended: {found.tracker.history.memos.get('closed') or found.tracker.status.state}.")
    index.set_session(None, settings.default_root())
    return None


def _fitted(session: History, kind: str, call: Options, resolve: Callable[[], Options], inherited: Options) -> Options:
    with settings.inheriting("the session", inherited):
        options = resolve()
    if (cpus := inherited["cpus_per_task"]) and options.get("cpus_per_task") == cpus and "cpus_per_task" not in call:
        options["cpus_per_task"] = max(cpus // plan(options, kind).tasks_per_node, 1)
    return options


def _say(session: Session, why: str) -> None:
    print(f"This run goes to the queue as a job of its own, not to {session.id}: {why}.")


def place(kind: str, call: Options, resolve: Callable[[], Options]) -> Options:
    """The run's options, as `resolve` makes them: on top of the session's if it then fits there."""
    wants_one = (
        index.session(settings.default_root())
        and settings.resolve(call).get("session", True)
        and not call.get("dry_run")
    )
    if not wants_one or (session := current()) is None:
        return resolve()
    history, why = session.tracker.history, None
    withheld = environment.recordable(environment.inherited(history.submission.local))[1]
    for inherited in session_capacity.inherited_options(history, kind, call):
        try:
            options = _fitted(history, kind, call, resolve, inherited)
            why = session_capacity.misfit(history, kind, options, call, sys.executable, withheld)
        except UsageError as error:
            why = why or str(error).partition(". ")[0].rstrip(".")
        else:
            if why is None:
                return options | {IN_SESSION: session}
    plan(options := resolve(), kind)  # if it is wrong anyway, that is all there is to say
    _say(session, str(why))
    return options


def hand_in(session: Session, folder: RunFolder, spec: Spec, options: Options, number: int) -> bool:
    with session.tracker.lock:
        if not (is_taken := session_queue.add(session.tracker.history, folder, spec, options, number)):
            _say(session, "it has just ended")
    return is_taken


def offer(history: History, changes: Options, options: Options) -> bool:
    """Whether the session takes a run that is being resumed."""
    if not options.get("session", True) or (session := current()) is None:
        return False
    spec = history.spec
    withheld = [name for name in spec.withheld if name in os.environ]
    if why := session_capacity.misfit(session.tracker.history, spec.kind, options, changes, spec.python, withheld):
        _say(session, why)
        return False
    return hand_in(session, history.folder, spec, options, history.highest_submission + 1)
