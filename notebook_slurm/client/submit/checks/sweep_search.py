"""A sweep's metric, scheduler and searcher, checked before it is queued."""

import importlib.util
import random
from collections.abc import Mapping
from typing import Any

from notebook_slurm.errors import UsageError

_NO_LAST_RUNG = 1_000_000  # Ray's default would end every trial at its hundredth result


def _scheduler(given: Any, space: Mapping[str, Any]) -> Any:
    from ray.tune import schedulers
    from ray.tune.search import sample

    name = given.lower() if isinstance(given, str) else None
    if name == "asha":
        return schedulers.ASHAScheduler(max_t=_NO_LAST_RUNG)
    if name == "pbt":
        # A width or a depth cannot change under weights that are copied from another trial.
        mutations: Any = {key: value for key, value in space.items() if isinstance(value, sample.Float)}
        if not mutations:
            raise UsageError("pbt changes the space's continuous values, such as tune.loguniform; this has none.")
        return schedulers.PopulationBasedTraining(
            "training_iteration", perturbation_interval=2, hyperparam_mutations=mutations
        )
    if given is not None and not isinstance(given, schedulers.TrialScheduler):
        hint = " Optuna is a searcher: --search optuna." * (name == "optuna")
        raise UsageError(f"scheduler is asha, pbt or one of Ray's scheduler objects, not {given!r}.{hint}")
    return given


def _searcher(given: Any) -> Any:
    from ray.tune import search

    if isinstance(given, str) and given.lower() == "optuna":
        if importlib.util.find_spec("optuna") is None:
            raise UsageError("That search needs Optuna: pip install optuna")
        from ray.tune.search.optuna import OptunaSearch

        return OptunaSearch(seed=random.getrandbits(32))
    if given is not None and not isinstance(given, search.Searcher | search.SearchAlgorithm):
        raise UsageError(f"search is optuna or one of Ray's searcher objects, not {given!r}.")
    return given


def resolve(
    space: Mapping[str, Any], metric: str | None, mode: str | None, scheduler: Any, search: Any
) -> dict[str, Any]:
    from ray.tune.schedulers import PopulationBasedTraining
    from ray.tune.search import Searcher

    from notebook_slurm.frameworks.ray import private

    scheduler, search = _scheduler(scheduler, space), _searcher(search)
    if isinstance(scheduler, PopulationBasedTraining) and isinstance(search, Searcher):
        raise UsageError("PBT chooses the configs itself, so it cannot be used with a searcher.")
    # Ray refuses to be told the metric twice.
    told = [each for each in (scheduler, search) if isinstance(getattr(each, "metric", None), str)]
    for each in told:
        its_mode = getattr(each, "mode", None) or private.mode_of(each)
        if (metric or each.metric) != each.metric or (mode or its_mode) != (its_mode or mode):
            raise UsageError(
                f"{type(each).__name__} is set to {its_mode} {each.metric}, not {mode} {metric}; say it once."
            )
        metric, mode = each.metric, mode or its_mode
    if mode not in (None, "min", "max"):
        raise UsageError(f"mode is min or max, not {mode!r}.")
    if bool(metric) != bool(mode) or (not metric and (scheduler or isinstance(search, Searcher))):
        raise UsageError(
            f"Say what to optimise, and which way: --metric {metric or 'val_loss'} --mode {mode or 'min'}."
        )
    for each in (scheduler, search) if told else ():
        if getattr(each, "metric", "") is None:
            each.set_search_properties(metric, mode, *[{}] * isinstance(each, Searcher))
    arguments = {} if told else {"metric": metric, "mode": mode}
    return {"metric": metric, "mode": mode, "scheduler": scheduler, "search": search, "tune_arguments": arguments}
