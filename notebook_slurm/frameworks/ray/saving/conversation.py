"""What a trial and the sweep's driver say to each other about the trial's Lightning fits."""

from notebook_slurm.frameworks.ray.saving.snapshots import SavedFit, SavedTrial
from notebook_slurm.lifecycle.events import TrialModel
from notebook_slurm.lifecycle.messages import Message, SaveOrder


class TrialHello(Message):
    trial_id: str


class Welcome(Message):
    attempt: int
    ordinal: int
    saved: SavedTrial | None


class Fitting(Message):
    """The trial has entered or left a fit. It can save only inside one."""

    is_fitting: bool


class SaveNow(Message):
    order: SaveOrder


class TrialSaved(Message):
    saved: SavedTrial
    error: str | None


class FitsChanged(Message):
    fits: list[SavedFit]


class ModelSeen(Message):
    model: TrialModel


class TrialNote(Message):
    text: str


ToDriver = TrialHello | Fitting | TrialSaved | FitsChanged | ModelSeen | TrialNote
ToTrial = Welcome | SaveNow
