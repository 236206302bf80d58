"""Runs Tune, on the first node, and acts between its steps."""

import functools
import math
import time
from dataclasses import replace
from typing import Any

from ray import tune

from notebook_slurm.config.trial_slots import Slots
from notebook_slurm.frameworks.ray import private, relay
from notebook_slurm.frameworks.ray.node import Daemons
from notebook_slurm.frameworks.ray.recording import Recorder
from notebook_slurm.frameworks.ray.saving import Saving
from notebook_slurm.payload.packing import Payload, by_name
from notebook_slurm.runtime.worker.link import Interrupted, Link
from notebook_slurm.runtime.worker.main import Failure
from notebook_slurm.store.trials import Trials

_TIDYING_SECONDS = 3
_SNAPSHOT_SHARE = 0.05  # of the driver's time, for the snapshots that keep finished trials finished


class _Stopped(BaseException):
    pass


class Driver:
    def __init__(self, link: Link, loaded: Payload, daemons: Daemons, resources: dict[str, int]) -> None:
        self._link, self._work, self._daemons = link, loaded.work, daemons
        self._cell_names = frozenset(by_name(loaded.definitions))
        asked = self._work["resources"]
        self._slots = Slots.of(link.world_size, resources["num_cpus"], resources["num_gpus"], **asked)
        self._saving = Saving(link)
        self._recorder = Recorder(link, self._saving, loaded.definitions)
        self._is_resuming = self._saving.restore()
        self._unsaved_ends = False
        self._next_snapshot = self._next_tidying = 0.0

    def _trainable(self) -> Any:
        work, slots = self._work, self._slots
        request: Any = work["own_resources"]
        if request is None:
            # Ray Train reserves its workers itself, and its trial only waits for them.
            bundle = {"memory": 1} if slots.spreads else {"CPU": slots.trial_cpus, "GPU": slots.trial_gpus}
            request = tune.PlacementGroupFactory([bundle])
        if work["form"] == "class":
            return tune.with_resources(work["trainable"], request)
        sweep = relay.Sweep(str(self._link.folder.path), self._saving.address, self._cell_names, work["uses_ray"])
        resources = request if not isinstance(request, tune.PlacementGroupFactory) else lambda _: request
        return private.relaying_trainable(functools.partial(relay.relay, sweep), "trial", resources)

    def run(self) -> None:
        work, slots, link = self._work, self._slots, self._link
        if work["own_resources"] is None:
            slots.require_fit()
        private.around_steps(self._begin, self._between_steps)
        at_most = work["max_concurrent"] or (slots.at_once if slots.spreads else None)
        recorded = Trials(link.folder.trials)
        recorded.refresh()
        all_failed = {trial.state for trial in recorded.each.values()} == {"failed"} and link.attempt.restart == 0
        again = tune.ResumeConfig(errored="restart" if all_failed else "skip")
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
                resume_config=again if self._is_resuming else None,
                raise_on_failed_trial=False,
                trial_dirname_creator=lambda trial: trial.trial_id,
                verbose=0,
                **work["tune_arguments"],
            )
        except _Stopped:
            return
        self._recorder.record(analysis.trials)
        recorded.refresh()
        self._conclude(recorded)

    def _conclude(self, recorded: Trials) -> None:
        failed = [trial for trial in recorded.each.values() if trial.state == "failed"]
        if failed and len(failed) == len(recorded.each):
            raise Failure(f"every trial failed; {failed[0].id}: {failed[0].cause}", failed[0].traceback)
        if failed:
            self._link.note(f"{len(failed)} of {len(recorded.each)} trials failed; {failed[0].id}: {failed[0].cause}")

    def _begin(self, controller: private.Controller) -> None:
        self._controller = controller
        controller.spare_the_searcher_other_results(self._work["metric"])
        self._link.take_signals()  # back from Ray and Tune
        if self._is_resuming and not controller.was_resumed:
            raise Failure("Tune could not restore the sweep; the log says why", "")
        if self._saving.scheduler:
            controller.restore_scheduler(self._saving.scheduler)
            self._saving.restore_random_streams()
            finished = sum(trial.is_finished() for trial in controller.trials)
            self._link.note(f"resumed the sweep with {finished} trials finished")
        self._recorder.begin(controller.trials, self._work["metric"], self._work["mode"])
        self._link.announce_loop()

    def _between_steps(self) -> None:
        controller, link = self._controller, self._link
        self._daemons.check()
        while not link.asked.empty():
            self._stop_trial(link.asked.get())
        if time.monotonic() >= self._next_tidying:
            private.free_reservations_of_dead_actors()
            self._next_tidying = time.monotonic() + _TIDYING_SECONDS
        trials = controller.trials
        self._unsaved_ends |= self._recorder.record(trials)
        total = max(controller.total, len(trials))
        link.metrics.progress = {
            "step": sum(trial.is_finished() for trial in trials),
            "total_steps": int(total) if math.isfinite(total) and total < 2**62 else None,
            "unit": "trial",
        }
        for trial in trials[-1:] if self._work["own_resources"] else []:
            bundle = trial.placement_group_factory.bundles[0]
            replace(self._slots, trial_cpus=bundle.get("CPU", 0), trial_gpus=bundle.get("GPU", 0)).require_fit()
        if not trials:
            return
        self._require_the_metric()
        verdict = self._saving.advance(controller)
        if verdict != "continue":
            raise _Stopped if verdict == "stop" else Interrupted
        if self._unsaved_ends and (began := time.monotonic()) >= self._next_snapshot:
            self._saving.write(controller, {"waits": False, "cause": "trial ended"})
            self._unsaved_ends, self._next_snapshot = False, began + (time.monotonic() - began) / _SNAPSHOT_SHARE

    def _require_the_metric(self) -> None:
        """A misspelt one would leave the scheduler and searcher blind for the whole sweep."""
        metric, reported = self._work["metric"], self._recorder.reported
        if metric and metric not in reported and self._recorder.has_completed_one:
            names = ", ".join(sorted(reported)) or "nothing"
            raise Failure(f"a trial completed, and none has reported {metric}; they report {names}", "")

    def _stop_trial(self, request: dict[str, Any]) -> None:
        for trial in self._controller.trials:
            if trial.trial_id == request["trial"] and not trial.is_finished():
                self._saving.stopped_early.append(trial.trial_id)
                self._controller.stop_trial(trial)
                self._link.note(f"trial {trial.trial_id} stopped")
        self._unsaved_ends |= self._recorder.record(self._controller.trials)
        self._link.send("record", record={"type": "answer", "id": request["id"]})
