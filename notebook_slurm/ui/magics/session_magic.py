"""`%slurm_session`."""

from notebook_slurm.client import finding
from notebook_slurm.client.session import Session
from notebook_slurm.client.submit import session as sessions
from notebook_slurm.client.submit import session_choice
from notebook_slurm.errors import UsageError, did_you_mean
from notebook_slurm.ui import widgets
from notebook_slurm.ui.magics.parse_line import Line

_VERBS = ("start", "status", "stop", "use")


def _named(line: Line, word: str) -> Session:
    known = line.namespace.get(word)
    found = known if isinstance(known, Session) else finding.attach(str(line.expand("", word)))
    if not isinstance(found, Session):
        raise UsageError(f"{found.id} is a run, not a session.")
    return found


def run(line: Line) -> Session | None:
    if line.answered_help():
        return None
    words, options, wait = line.parse()
    verb, *names = words or ["start" if options else "status"]
    if verb not in _VERBS:
        raise UsageError(f"Say {', '.join(_VERBS[:-1])} or use, not {verb}.{did_you_mean(verb, _VERBS)}")
    if (options and verb != "start") or len(names) > (verb != "start") or (verb == "use" and not names):
        raise UsageError("Write %slurm_session start [--options], status [ID], stop [ID] or use ID.")
    session = (
        sessions.session(**options)
        if verb == "start"
        else _named(line, names[0])
        if names
        else session_choice.current()
    )
    if session is None:
        if verb != "start":
            print("This notebook has no session. %slurm_session start --gpus 1 --time 2h starts one.")
        return None
    if verb == "stop":
        session.stop()
        print(f"{session.id} has stopped.")
        return None
    if verb == "use":
        if not session.is_open:
            raise UsageError(f"{session.id} has ended.")
        session.use()
    widgets.show(session)
    return session.wait() if wait else session
