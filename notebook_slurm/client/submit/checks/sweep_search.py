"""A sweep's metric, scheduler and searcher, checked before it is queued."""

import importlib.util
import random
from collections.abc import Mapping
from typing import Any

from notebook_slurm.errors import UsageError

_NO_RESULT_LIMIT = 1_000_000  # Ray's default would end every trial at its hundredth result


def _scheduler(given: Any, space: Mapping[str, Any]) -> Any:
    from ray.tune import schedulers
    from ray.tune.search import sample

    name = given.lower() if isinstance(given, str) else None
    if name == "asha":
        return schedulers.ASHAScheduler(max_t=_NO_RESULT_LIMIT)
    if name == "pbt":
        # A width or a depth cannot change under weights that are copied from another trial.
        mutations: Any = {key: value for key, value in space.items() if isinstance(value, sample.Float)}
        if not mutations:
            raise UsageError("pbt changes the space's continuous values, such as tune.loguniform; this has none.")
        return schedulers.PopulationBasedTraining(
            "training_iteration", perturbation_interval=2, hyperparam_mutations=mutations
        )
    if given is not None and not isinstance(given, schedulers.TrialScheduler):
        hint = " Optuna is a searcher: --search optuna." if name == "optuna" else ""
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


def _agree_on_goal(part: Any, metric: str | None, mode: str | None) -> tuple[str, str | None]:
    """Return the metric and the mode of a scheduler or a searcher that was made with a metric of its own."""
    from notebook_slurm.frameworks.ray import private

    its_mode = getattr(part, "mode", None) or private.mode_of(part)
    if (metric and metric != part.metric) or (mode and its_mode and mode != its_mode):
        raise UsageError(f"{type(part).__name__} is set to {its_mode} {part.metric}, not {mode} {metric}; say it once.")
    return part.metric, mode or its_mode


def _tell_goal(part: Any, metric: str | None, mode: str | None) -> None:
    from ray.tune.search import Searcher

    if isinstance(part, Searcher):
        part.set_search_properties(metric, mode, {})
    else:
        part.set_search_properties(metric, mode)


def resolve(
    space: Mapping[str, Any], metric: str | None, mode: str | None, scheduler: Any, search: Any
) -> dict[str, Any]:
    """Return the entries of a sweep's work that say what is optimised and how, with Ray's objects in place of names."""
    from ray.tune.schedulers import PopulationBasedTraining
    from ray.tune.search import Searcher

    scheduler, search = _scheduler(scheduler, space), _searcher(search)
    if isinstance(scheduler, PopulationBasedTraining) and isinstance(search, Searcher):
        raise UsageError("PBT chooses the configs itself, so it cannot be used with a searcher.")
    with_own_metric = [part for part in (scheduler, search) if isinstance(getattr(part, "metric", None), str)]
    for part in with_own_metric:
        metric, mode = _agree_on_goal(part, metric, mode)
    if mode not in (None, "min", "max"):
        raise UsageError(f"mode is min or max, not {mode!r}.")
    if bool(metric) != bool(mode) or (not metric and (scheduler or isinstance(search, Searcher))):
        raise UsageError(
            f"Say what to optimise, and which way: --metric {metric or 'val_loss'} --mode {mode or 'min'}."
        )
    arguments = {"metric": metric, "mode": mode}
    if with_own_metric:
        # Ray refuses to be told the metric twice, so the other part is told here, and Tune is not.
        arguments = {}
        for part in (scheduler, search):
            if getattr(part, "metric", "") is None:
                _tell_goal(part, metric, mode)
    return {"metric": metric, "mode": mode, "scheduler": scheduler, "search": search, "tune_arguments": arguments}
