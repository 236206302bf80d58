"""Whether a run goes to the notebook's session or to the queue."""

import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from notebook_slurm.client.submit import session_capacity
from notebook_slurm.client.watching import trackers
from notebook_slurm.client.watching.tracker import Tracker
from notebook_slurm.config import environment, settings
from notebook_slurm.config.layout import plan
from notebook_slurm.config.options import Options
from notebook_slurm.errors import UsageError
from notebook_slurm.lifecycle.kinds import Kind
from notebook_slurm.store import index
from notebook_slurm.store.folder import RunFolder
from notebook_slurm.store.history import StoredHistory


class Placement(NamedTuple):
    """A new run's options, and the session that has room for it, if one has."""

    options: Options
    session: Tracker | None = None


def is_open(session: Tracker) -> bool:
    session.refresh()
    return session.is_live and not session.history.session.closed_because


def _session_of(notebook: str | None) -> Tracker | None:
    """Return the session that a notebook, by default this one, used last. It may have ended."""
    # A run that submitted to its own session would wait for itself.
    if "TORCHELASTIC_RUN_ID" in os.environ or (path := index.session(settings.default_root(), notebook)) is None:
        return None
    try:
        session = trackers.of_folder(RunFolder(path))
    except UsageError:  # it has been deleted, or cannot be read at the moment
        return None
    trackers.bring_up_to_date([session])
    return session


def current() -> Tracker | None:
    """Return this notebook's session, if it is open."""
    if (session := _session_of(None)) is None or is_open(session):
        return session
    print(f"{session.folder.id} has ended: {session.history.session.closed_because or session.status.state}.")
    index.set_session(None, settings.default_root())
    return None


def say_why_not(session: Tracker, why: str) -> None:
    print(f"This run goes to the queue as a job of its own, not to {session.folder.id}: {why}.")


def _on_top_of(inherited: Options, kind: Kind, call: Options, resolve: Callable[[], Options]) -> Options:
    with settings.inheriting("the session", inherited):
        options = resolve()
    if (cpus := inherited["cpus_per_task"]) and options.get("cpus_per_task") == cpus and "cpus_per_task" not in call:
        options["cpus_per_task"] = max(cpus // plan(options, kind).tasks_per_node, 1)
    return options


def place(kind: Kind, call: Options, resolve: Callable[[], Options]) -> Placement:
    """Return the run's options as `resolve` makes them, on top of the session's if the run then fits there."""
    wants_one = (
        index.session(settings.default_root())
        and settings.resolve(call).get("session", True)
        and not call.get("dry_run")
    )
    if not wants_one or (session := current()) is None:
        return Placement(resolve())
    history, why = session.history, None
    withheld = environment.recordable(environment.inherited(history.submission.local))[1]
    for inherited in session_capacity.inherited_options(history, kind, call):
        try:
            options = _on_top_of(inherited, kind, call, resolve)
            why = session_capacity.misfit(history, kind, options, call, sys.executable, withheld)
        except UsageError as error:
            why = why or str(error).partition(". ")[0].rstrip(".")
        else:
            if why is None:
                return Placement(options, session)
    plan(options := resolve(), kind)  # if it is wrong anyway, that is all there is to say
    say_why_not(session, str(why))
    return Placement(options)


def for_resume(history: StoredHistory, changes: Options, options: Options) -> Tracker | None:
    """Return the session that takes a run which is being resumed.

    That is this notebook's. The sidebar and the command have none, and use that of the notebook that submitted the run.
    """
    spec = history.spec
    if not options.get("session", True):
        return None
    session = current() or (_session_of(spec.notebook) if spec.notebook else None)
    if session is None or not is_open(session):
        return None
    withheld = [name for name in spec.withheld if name in os.environ]
    if why := session_capacity.misfit(session.history, spec.kind, options, changes, spec.python, withheld):
        say_why_not(session, why)
        return None
    return session
