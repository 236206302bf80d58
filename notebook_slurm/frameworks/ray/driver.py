"""Runs Tune on the first node. Between Tune's steps it records the trials, saves the sweep and answers requests."""

import functools
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

from ray import tune

from notebook_slurm.config.trial_slots import Slots
from notebook_slurm.frameworks.ray import private, relay
from notebook_slurm.frameworks.ray.environment import NodeResources
from notebook_slurm.frameworks.ray.node import Daemons
from notebook_slurm.frameworks.ray.recording import Recorder
from notebook_slurm.frameworks.ray.saving.resuming import Resumption
from notebook_slurm.frameworks.ray.saving.saver import Saver
from notebook_slurm.frameworks.ray.work import SweepWork
from notebook_slurm.lifecycle.events import Answer, Request
from notebook_slurm.lifecycle.messages import AfterSave, SaveOrder
from notebook_slurm.lifecycle.states import Cause
from notebook_slurm.payload.packing import Payload, by_name
from notebook_slurm.runtime.worker.failures import ExplainedFailure
from notebook_slurm.runtime.worker.link import Interrupted, Link
from notebook_slurm.store.files.patience import retried
from notebook_slurm.store.metrics import ProgressReport
from notebook_slurm.store.trials import Trials, TrialState

_TIDYING_SECONDS = 3
_CHORE_SHARE = 0.05  # of the driver's time, for each chore


class _Stopped(BaseException):
    """The user has stopped the sweep, and it is saved."""


class _Chore:
    """Spaces out something that the driver does again and again, so that it leaves Tune most of the time."""

    def __init__(self, least_seconds_between: float = 0) -> None:
        self._least_seconds_between = least_seconds_between
        self._due_at = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    @contextmanager
    def doing(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._due_at = began + max((time.monotonic() - began) / _CHORE_SHARE, self._least_seconds_between)


class Driver:
    def __init__(self, link: Link, loaded: Payload, daemons: Daemons, resources: NodeResources) -> None:
        self._link, self._daemons = link, daemons
        self._work = cast(SweepWork, loaded.work)
        self._cell_names = frozenset(by_name(loaded.definitions))
        self._slots = Slots.of(link.world_size, resources.num_cpus, resources.num_gpus, **self._work["resources"])
        self._recorded = Trials(link.folder.trials)
        retried(self._recorded.refresh)
        self._resumption = Resumption(link, self._recorded)
        self._ledger = self._resumption.ledger
        self._saver = Saver(link, self._ledger)
        self._recorder = Recorder(link, self._saver, self._ledger, loaded.definitions)
        self._has_unsaved_ends = False  # a trial has ended since the last snapshot
        self._snapshotting, self._tidying = _Chore(), _Chore(_TIDYING_SECONDS)

    def _trainable(self) -> Any:
        work, slots = self._work, self._slots
        request = work["own_resources"]
        if request is None:
            # Ray Train reserves its workers itself, and its trial only waits for them.
            bundle = {"memory": 1} if slots.spreads else {"CPU": slots.trial_cpus, "GPU": slots.trial_gpus}
            request = tune.PlacementGroupFactory([bundle])
        if work["form"] == "class":
            return tune.with_resources(work["trainable"], request)
        sweep = relay.Sweep(str(self._link.folder.path), self._saver.address, self._cell_names, work["uses_ray"])
        resources = request if not isinstance(request, tune.PlacementGroupFactory) else lambda _: request
        return private.relaying_trainable(functools.partial(relay.relay, sweep), "trial", resources)

    def _resume_config(self) -> tune.ResumeConfig | None:
        if not self._resumption.has_state:
            return None
        # Someone who resumes a sweep in which every trial failed wants them tried again.
        all_failed = {trial.state for trial in self._recorded.each.values()} == {TrialState.FAILED}
        return tune.ResumeConfig(errored="restart" if all_failed and self._link.attempt.restart == 0 else "skip")

    def run(self) -> None:
        work, slots, link = self._work, self._slots, self._link
        if work["own_resources"] is None:
            slots.require_fit()
        private.around_steps(self._begin, self._between_steps)
        private.keep_loggers_from_fetching()
        at_most = work["max_concurrent"] or (slots.at_once if slots.spreads else None)
        try:
            analysis = tune.run(
                self._trainable(),
                name=link.folder.experiment.name,
                storage_path=str(link.folder.path),
                config=work["space"],
                num_samples=work["samples"],
                scheduler=work["scheduler"],
                search_alg=work["search"],
                max_concurrent_trials=at_most,
                callbacks=[self._recorder],
                reuse_actors=work["form"] != "class",
                resume_config=self._resume_config(),
                raise_on_failed_trial=False,
                trial_dirname_creator=lambda trial: trial.trial_id,
                verbose=0,
                **work["tune_arguments"],
            )
        except _Stopped:
            retried(self._recorder.write_or_raise)
            return
        self._recorder.record(analysis.trials)
        retried(self._recorder.write_or_raise)
        self._report_failed_trials()

    def _report_failed_trials(self) -> None:
        retried(self._recorded.refresh)
        trials = self._recorded.each.values()
        failed = [trial for trial in trials if trial.state is TrialState.FAILED]
        if failed and len(failed) == len(trials):
            raise ExplainedFailure(f"every trial failed; {failed[0].id}: {failed[0].cause}", failed[0].traceback)
        if failed:
            self._link.note(f"{len(failed)} of {len(trials)} trials failed; {failed[0].id}: {failed[0].cause}")

    def _begin(self, controller: private.Controller) -> None:
        metric, mode = self._work["metric"], self._work["mode"]
        self._controller = controller
        controller.tell_searcher_only_results_with(metric)
        self._link.take_signals()  # back from Ray and Tune
        self._resumption.finish(controller)
        self._saver.begin(controller, metric, mode)
        self._recorder.begin(controller.trials, self._recorded, metric, mode)
        self._link.announce_loop()

    def _between_steps(self) -> None:
        self._daemons.check()
        while not self._link.requests.empty():
            self._stop_trial(self._link.requests.get())
        trials = self._controller.trials
        self._has_unsaved_ends |= self._recorder.record(trials)
        self._report_progress(trials)
        if not trials:
            return
        if self._work["own_resources"]:
            self._require_room_for(trials[-1])
        self._require_the_metric()
        self._save_if_due()
        if self._tidying.is_due or self._controller.is_finished:
            with self._tidying.doing():
                private.free_reservations_of_dead_actors()
                self._saver.prune()

    def _report_progress(self, trials: list[private.RayTrial]) -> None:
        total = max(self._controller.total, len(trials))
        finished = sum(trial.is_finished() for trial in trials)
        is_bounded = math.isfinite(total) and total < 2**62
        self._link.metrics.progress = ProgressReport(finished, int(total) if is_bounded else None, unit="trial")

    def _save_if_due(self) -> None:
        after_save = self._saver.advance()
        if after_save is AfterSave.STOP:
            raise _Stopped
        if after_save is not AfterSave.CONTINUE:
            raise Interrupted
        # So that finished trials stay finished if a node crashes.
        if self._has_unsaved_ends and self._snapshotting.is_due:
            with self._snapshotting.doing():
                self._saver.write_snapshot(SaveOrder(Cause.TRIAL_ENDED))
            self._has_unsaved_ends = False

    def _require_room_for(self, trial: private.RayTrial) -> None:
        """Refuse a trial that asks for more than a node has, for which Ray would wait for ever."""
        bundle = trial.placement_group_factory.bundles[0]
        replace(self._slots, trial_cpus=bundle.get("CPU", 0), trial_gpus=bundle.get("GPU", 0)).require_fit()

    def _require_the_metric(self) -> None:
        """Refuse a misspelt metric, which would leave the scheduler and the searcher blind for the whole sweep."""
        metric, reported = self._work["metric"], self._recorder.reported_metrics
        if metric and metric not in reported and self._recorder.has_completed_a_trial:
            names = ", ".join(sorted(reported)) or "nothing"
            raise ExplainedFailure(f"a trial completed, and none has reported {metric}; they report {names}")

    def _stop_trial(self, request: Request) -> None:
        for trial in self._controller.trials:
            if trial.trial_id == request.trial and not trial.is_finished():
                self._ledger.stopped_early.append(trial.trial_id)
                self._controller.stop_trial(trial)
                self._link.note(f"trial {trial.trial_id} stopped")
        self._has_unsaved_ends |= self._recorder.record(self._controller.trials)
        self._link.record(Answer(request.id))
