"""`%slurm_session` starts, shows, stops or joins a session."""

from enum import StrEnum

from notebook_slurm.client import api
from notebook_slurm.client.session import Session
from notebook_slurm.client.submit import session_choice
from notebook_slurm.errors import UsageError, did_you_mean
from notebook_slurm.ui import widgets
from notebook_slurm.ui.magics.parse_line import Line


class _Verb(StrEnum):
    START = "start"
    STATUS = "status"
    STOP = "stop"
    USE = "use"


def _named(line: Line, word: str) -> Session:
    known = line.namespace.get(word)
    found = known if isinstance(known, Session) else api.attach(str(line.expand("", word)))
    if not isinstance(found, Session):
        raise UsageError(f"{found.id} is a run, not a session.")
    return found


def _parse_verb(words: list[str], has_options: bool) -> _Verb:
    """Return what the line asks for, after checking that its other words suit that."""
    if not words:
        return _Verb.START if has_options else _Verb.STATUS
    typed, *names = words
    try:
        verb = _Verb(typed)
    except ValueError:
        raise UsageError(f"Say start, status, stop or use, not {typed}.{did_you_mean(typed, _Verb)}") from None
    if verb is _Verb.START:
        is_valid = not names
    elif verb is _Verb.USE:
        is_valid = len(names) == 1 and not has_options
    else:
        is_valid = len(names) <= 1 and not has_options
    if not is_valid:
        raise UsageError("Write %slurm_session start [--options], status [ID], stop [ID] or use ID.")
    return verb


def run(line: Line) -> Session | None:
    if line.answered_help():
        return None
    words, options, wait = line.parse()
    verb = _parse_verb(words, bool(options))
    if verb is _Verb.START:
        session: Session | None = api.session(**options)
    elif len(words) > 1:
        session = _named(line, words[1])
    else:
        tracker = session_choice.current()
        session = Session.of(tracker) if tracker else None
    if session is None:
        if verb is not _Verb.START:  # a start gives none only in a dry run
            print("This notebook has no session. %slurm_session start --gpus 1 --time 2h starts one.")
        return None
    if verb is _Verb.STOP:
        session.stop()
        print(f"{session.id} has stopped.")
        return None
    if verb is _Verb.USE:
        if not session.is_open:
            raise UsageError(f"{session.id} has ended.")
        session.use()
    widgets.show(session)
    return session.wait() if wait else session
