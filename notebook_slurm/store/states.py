"""A run's state, derived from its history and from what the scheduler last said."""

from dataclasses import dataclass

from notebook_slurm.store.history import History

LIVE = frozenset({"pending", "running", "requeuing"})
FINAL = frozenset({"paused", "completed", "stopped", "failed", "cancelled"})
OUT_OF_MEMORY = "out of memory: ask for more with --mem"
DELETED = "its folder was deleted; its job may still be running, and Cancel ends it"
SUCCEEDED = frozenset({"completed", "stopped"})
CANNOT_SAVE = "this work has no way to save: loop over job.steps(), or set save_signal"


@dataclass(frozen=True)
class JobView:
    """A job as the scheduler sees it."""

    id: str
    state: str
    reason: str = ""
    restarts: int = 0
    start: float | None = None  # an estimate while it is pending
    end: float | None = None


@dataclass(frozen=True)
class Status:
    state: str
    reason: str = ""
    traceback: str = ""


def final_status(history: History) -> Status | None:
    """How the run ended, if the files say so."""
    attempt, verdict = history.attempt, history.verdict
    ended = attempt.ended if attempt and attempt.ended and attempt.ended["outcome"] in FINAL else None
    # The job's own word beats what was inferred, even if it arrives late; only a result beats the user's.
    if ended and (ended["outcome"] == "completed" or not (verdict and verdict["by_user"])):
        return Status(ended["outcome"], ended["reason"], ended["traceback"])
    if verdict:
        return Status(verdict["state"], verdict["reason"], verdict["traceback"])
    return None


def status(history: History, job: JobView | None = None) -> Status:
    if final := final_status(history):
        return final
    attempt = history.attempt
    if attempt is None:
        return Status("requeuing" if history.submission.continues and history.attempts else "pending")
    if attempt.ended and attempt.ended["outcome"] == "requeuing":
        return Status("requeuing", attempt.ended["reason"])
    if job and job.restarts > attempt.restart:
        return Status("requeuing", attempt.interrupted or "requeued by Slurm")
    if job and job.state in ("SUSPENDED", "STOPPED"):
        return Status("running", "suspended by Slurm")
    return Status("running", attempt.interrupted or "")


def after_interruption(history: History, cause: str) -> Status:
    """Return the state of a run whose job Slurm has ended for this cause and has not requeued."""
    if cause != "cancelled" and history.spec.kind == "session":
        return Status("stopped", cause)
    if cause == "cancelled":
        return Status("cancelled", "by scancel")
    if history.can_save or cause == "SIGTERM":
        return Status("paused", f"{cause}, and it was not requeued; resume it to go on")
    return Status("failed", f"{cause}, with no way to save")


def refusal(history: History, state: str, action: str) -> str | None:
    """Why a control does not apply now, or None if it does."""
    applies_to = {
        "checkpoint": {"running"},
        "signal": {"running"},
        "stacks": {"running"},
        "stop_trial": {"running"},
        "resume": FINAL - {"completed"},
        "stop": LIVE | {"paused"},
        "cancel": LIVE | {"paused"},
    }
    if history.verdict and history.verdict["reason"] == DELETED:
        return None if action == "cancel" else "its folder was deleted"
    if history.spec.kind == "session":
        applies_to = {"stop": LIVE, "cancel": LIVE}
        if action not in applies_to:
            return "it is a session, which can only be stopped or cancelled"
    if state not in applies_to.get(action, LIVE):
        way_on = "; to train further, fit again with ckpt_path=run.checkpoints[-1]"
        return f"the run is {state}" + way_on * ((action, state, history.spec.kind) == ("resume", "completed", "fit"))
    if state == "running" and action not in ("signal", "stacks", "cancel") and not history.can_save:
        return None if history.spec.kind == "session" else CANNOT_SAVE
    return None
