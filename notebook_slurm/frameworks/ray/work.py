"""What `ns.tune` sends to the job. It is stored in the run's payload as a plain dict."""

from typing import Any, Literal, NotRequired, TypedDict


class TrialRequest(TypedDict):
    """What one trial asks for. Where a number is None, the job chooses it."""

    trial_cpus: float | None
    trial_gpus: float | None
    spreads: bool  # a trial is several processes, which may be on different nodes


class SweepWork(TypedDict):
    # The trainable is a function, a LightningModule class, a Trainable class or a Ray Train trainer.
    form: Literal["function", "module", "class", "trainer"]
    trainable: Any
    space: dict[str, Any]
    samples: int
    metric: str | None
    mode: str | None
    scheduler: Any
    search: Any
    tune_arguments: dict[str, Any]  # passed on to `tune.run`
    resources: TrialRequest
    own_resources: Any  # the trainable's own request, if numbers cannot stand for it
    max_concurrent: int | None
    uses_ray: bool  # the trials call Ray, so they cannot be forks
    seed: int
    # These three come only with a LightningModule class.
    family: NotRequired[str]  # the package: lightning.pytorch or pytorch_lightning
    data: NotRequired[dict[str, Any]]
    trainer: NotRequired[dict[str, Any]]
