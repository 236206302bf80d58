"""Finds the line of a job's logs that says why it died, for when the job could not record that itself."""

import re
from pathlib import Path

from notebook_slurm.store.files.lines import Follower
from notebook_slurm.store.history import StoredHistory

_TAIL_BYTES = 1 << 14
_LONGEST = 500
# From the end of the log only: the work may have printed and survived a traceback long before.
_TRACEBACK = re.compile(r"^Traceback \(most recent call last\):\n(?:[ \t].*\n)+(\S.*)\n(?:.*\n){0,5}\Z", re.MULTILINE)
_FATAL = re.compile(r"oom.kill|out of memory|execve\(\)|Fatal Python error|error while loading shared", re.IGNORECASE)
_FROM_SLURM = re.compile(r"(\[.*?\] )?(srun|slurmstepd\S*|error):")
_SAYS_NOTHING = re.compile(
    r"Terminating StepId|Job step aborted|lost the connection to rank 0|Force Terminated|--help. for more|^\++ "
)


def tail(path: Path, start: int = 0) -> str:
    (file := Follower(path)).offset = start
    return file.read(at_most=_TAIL_BYTES).decode(errors="replace")


def of_ranks(history: StoredHistory) -> list[str]:
    """Return the end of what each rank has printed in the current job."""
    starts = history.submission.log_starts or [0] * history.submission.tasks
    return [tail(history.folder.log(rank), start) for rank, start in enumerate(starts)]


def find(job_log: str, printed: list[str], has_begun: bool) -> str | None:
    """Return the most telling line. Once the work has begun, what it printed last is no evidence of why it died."""
    of_job = [line for line in job_log.splitlines() if line.strip() and not _SAYS_NOTHING.search(line)]
    of_slurm = [line for line in of_job if _FROM_SLURM.match(line)]
    early = [] if has_begun else [*(text.strip().rpartition("\n")[2] for text in printed), *reversed(of_job)]
    best_first = [
        *(
            found[1]
            for text in [*printed, "".join(f"{line}\n" for line in of_job)]
            for found in _TRACEBACK.finditer(text)
        ),
        *filter(_FATAL.search, of_job),
        *(line for line in early if line and line not in of_slurm),
        *of_slurm,
    ]
    return best_first[0].strip()[:_LONGEST] if best_first else None
