"""Finds what an attempt of a sweep can resume from, and puts it in place. No trial's files are deleted here."""

import pickle
import random
from pathlib import Path

import numpy

from notebook_slurm.frameworks.ray import private
from notebook_slurm.frameworks.ray.saving import snapshots
from notebook_slurm.frameworks.ray.saving.snapshots import Ledger, Snapshot
from notebook_slurm.payload import kernel_state
from notebook_slurm.runtime.worker.failures import ExplainedFailure
from notebook_slurm.runtime.worker.link import Link
from notebook_slurm.store.files.patience import is_missing, retried
from notebook_slurm.store.trials import Trials, locate


def capture_random_streams() -> bytes:
    """Return the state of the global streams, from which Tune draws configs and PBT's changes."""
    return pickle.dumps((random.getstate(), numpy.random.get_state()))


def _restore_random_streams(saved: bytes) -> None:
    of_python, of_numpy = pickle.loads(saved)
    random.setstate(of_python)
    numpy.random.set_state(of_numpy)


class Resumption:
    """Resumes from the attempt's snapshot or, if there is none, from the state that Tune keeps in its own folder.

    Tune's own state has the trials and the searcher, but neither the scheduler nor the trials' saved fits. If that is
    gone too, the sweep starts again with new trials, beside the folders of the old ones.
    """

    def __init__(self, link: Link, recorded: Trials) -> None:
        self._link, self._recorded = link, recorded
        self._experiment = experiment = link.folder.experiment
        self._snapshot = snapshot = self._read_snapshot()
        if snapshot:
            retried(lambda: snapshot.put_back_tune_files(experiment))
            self.ledger = snapshot.ledger
            self._find_saved_fits()
        else:
            self.ledger = Ledger(ordinals={trial_id: place for place, trial_id in enumerate(recorded.each)})
        self.has_state = snapshot is not None or retried(lambda: private.has_saved_trials(experiment))

    def _read_snapshot(self) -> Snapshot | None:
        if self._link.resumes_from is None:
            return None
        try:
            return snapshots.read(self._link.resumes_from)
        except FileNotFoundError:  # it was purged after the attempt began
            return None

    def _locate(self, stored: str) -> str:
        return str(locate(stored, self._experiment, self.ledger.ordinals))

    def _find_saved_fits(self) -> None:
        for trial_id, saved in list(self.ledger.saved.items()):
            saved.started_from = saved.started_from and self._locate(saved.started_from)
            for fit in saved.fits:
                fit.path = self._locate(fit.path)
            if any(is_missing(Path(fit.path)) for fit in saved.fits):
                del self.ledger.saved[trial_id]
                self._link.note(f"the saved fit of trial {trial_id} is gone, so the trial goes back to before it")

    def finish(self, controller: private.Controller) -> None:
        """Restore what Tune has not, once it has read its own files."""
        if not controller.was_resumed:
            self._start_again()
            return
        self._forget_missing_checkpoints(controller)
        finished = sum(trial.is_finished() for trial in controller.trials)
        if self._snapshot:
            controller.restore_scheduler(self._snapshot.scheduler)
            self._link.note(f"resumed the sweep with {finished} trials finished")
        else:
            self._link.note(
                f"the sweep has no checkpoint, so it resumed from Tune's own files, with {finished} trials finished."
                " The scheduler starts afresh, and the other trials go back to the last checkpoint that they reported"
            )
        if self._snapshot and self._snapshot.random_streams:
            _restore_random_streams(self._snapshot.random_streams)
        else:
            # Each attempt starts with the kernel's streams, and would draw the first configs again.
            kernel_state.branch(self._link.attempt_number)

    def _start_again(self) -> None:
        if self._snapshot:
            raise ExplainedFailure("Tune could not restore the sweep; the log says why")
        self.ledger.ordinals.clear()
        if ended := sum(trial.state.has_ended for trial in self._recorded.each.values()):
            self._link.note(
                f"the sweep's saved state is gone, so it starts again with new trials. The {ended} that had ended are"
                f" no longer listed, and their files stay in {self._experiment}"
            )

    def _forget_missing_checkpoints(self, controller: private.Controller) -> None:
        """Tune's state may list checkpoints that have been pruned or purged since it was written."""
        for trial in controller.trials:
            for path in private.checkpoints_of(trial, None):
                if is_missing(Path(path)):
                    controller.forget_checkpoint(trial, path)
            if not trial.is_finished() and trial.checkpoint and is_missing(Path(trial.checkpoint.path)):
                controller.go_back_to_listed_checkpoint(trial)
                goes_to = "an earlier one" if trial.checkpoint else "its beginning"
                self._link.note(f"the last checkpoint of trial {trial.trial_id} is gone, so it goes back to {goes_to}")
