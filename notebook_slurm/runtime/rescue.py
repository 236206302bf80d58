"""Run by the job script when srun fails. If a lost node took the leader with it, this requeues in its place."""

import sys

from notebook_slurm.backends.slurm import commands
from notebook_slurm.runtime.leader import ending
from notebook_slurm.runtime.leader.journal import Journal
from notebook_slurm.runtime.task import run_folder
from notebook_slurm.store.history import History


def main(run_path: str, submission: int) -> int:
    history = History(run_folder(run_path))
    is_open = history.submission.number == submission and history.attempt and not history.attempt.ended
    if not is_open or not commands.lost_a_node(history.folder.job_log(submission).read_text(errors="replace")):
        return 1
    journal = Journal(history)
    journal.note(f"attempt {history.attempts[-1].number} lost a node")
    lost = ending.Ending(len(history.attempts), "requeuing", "node failure", "node failure")
    ending.record(journal, lost)  # now, because the requeue ends the job script and this process with it
    return ending.conclude(journal, lost)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2])))
