"""Run by the job script when srun fails. If a lost node took the leader with it, this requeues in its place."""

import sys

from notebook_slurm.backends.slurm_tools import job_logs
from notebook_slurm.backends.table import backend_of
from notebook_slurm.lifecycle.ending import Ending, events_of
from notebook_slurm.lifecycle.states import Cause, Outcome
from notebook_slurm.runtime.conclusion import conclude
from notebook_slurm.runtime.journal import Journal
from notebook_slurm.runtime.task import run_folder
from notebook_slurm.store.history import StoredHistory


def main(run_path: str, submission: int) -> int:
    history = StoredHistory(run_folder(run_path))
    attempt, backend = history.attempt, backend_of(history)
    if attempt is None or attempt.submission != submission or attempt.ended:
        return 1
    if not job_logs.lost_a_node(backend.log_file.read_text(errors="replace")):
        return 1
    journal = Journal(history)
    journal.note(f"attempt {attempt.number} lost a node")
    ending = Ending(attempt.number, Outcome.REQUEUING, Cause.NODE_FAILURE, str(Cause.NODE_FAILURE))
    journal.record(*events_of(history, ending))  # now, because the requeue ends the job script and this process too
    return conclude(journal, backend, attempt, ending)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2])))
