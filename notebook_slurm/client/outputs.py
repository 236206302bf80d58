"""A run's result and weights, as objects of this process."""

import pickle
import sys
import threading
from pathlib import Path
from typing import Any

from notebook_slurm.errors import RunFailed, UsageError
from notebook_slurm.payload import code_copy, packing, results, versions
from notebook_slurm.payload.loading import untrusted
from notebook_slurm.payload.packing import Definition
from notebook_slurm.private.torch import uncompiled
from notebook_slurm.store import checkpoints
from notebook_slurm.store.history import History


class CannotUnpack(UsageError):
    """The payload is whole, but this kernel's Python or libraries differ too much from those that made it."""


class Outputs:
    """The process that submitted fills in the originals. Any other rebuilds them from the payload."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._folder = history.folder
        self._lock = threading.RLock()
        self.originals: list[Definition] | None = None
        self.were_assigned = False
        self.model: Any = None
        self.namespace: dict[str, Any] | None = None  # where a cell's `out` variables go
        self.weights_as_submitted: str | None = None

    def unpack(self) -> packing.Payload:
        try:
            with code_copy.borrowed(self._folder.code):
                # Globals of its own, so that none of the notebook's names is touched.
                return packing.load(self._folder, {"__name__": "__main__"})
        except UsageError:
            raise
        except Exception as error:  # unpickling runs the code of any library
            python = self._history.spec.versions.get(versions.PYTHON, "3.11")
            raise CannotUnpack(
                f"The classes of {self._folder.id}, which Python {python} submitted, cannot be loaded in this kernel"
                f" ({type(error).__name__}: {error}). For its weights, make the model again and call run.load(model)."
            ) from error

    def definitions(self) -> list[Definition]:
        with self._lock:
            if self.originals is None:
                unpacked = self.unpack() if self._folder.payload.exists() else packing.Payload({}, [])
                self.originals, self.model = unpacked.definitions, unpacked.work.get("model")
            return self.originals

    def find(self, checkpoint: str | Path) -> Path:
        history = self._history
        if checkpoint == "last":
            if not history.checkpoints:
                raise UsageError(f"{self._folder.id} has no checkpoint yet; run.checkpoint() makes one.")
            return checkpoints.location(self._folder, list(history.checkpoints.values())[-1])
        if checkpoint == "best" and "best" not in history.memos:
            raise UsageError(
                f"{self._folder.id} has no best checkpoint: that takes a Trainer with"
                ' ModelCheckpoint(monitor="val_loss") among its callbacks, and one validation.'
            )
        path = Path(history.memos["best"] if checkpoint == "best" else checkpoint).expanduser()
        if not path.exists():
            raise UsageError(f'There is no checkpoint at {path}. Name "last", "best" or one of run.checkpoints.')
        if path.stat().st_uid != self._folder.path.stat().st_uid:
            raise UsageError(f"{path} belongs to another user, so it is not loaded.")
        return path

    def _definitions_if_possible(self) -> list[Definition]:
        try:
            return self.definitions()
        except CannotUnpack:
            return []

    def read_checkpoint(self, path: Path) -> dict[str, Any]:
        # A ModelCheckpoint may keep its best file anywhere.
        is_own = untrusted.is_from_own_run(path) or str(path) == self._history.memos.get("best")
        with code_copy.borrowed(self._folder.code):
            return results.load_checkpoint(path, self._definitions_if_possible, is_own or untrusted.trusts_every_file())

    def load(self, model: Any, checkpoint: str | Path) -> Any:
        from notebook_slurm.client import weights

        self._folder.require_own()
        path = self.find(checkpoint)
        if model is None and self._history.spec.kind != "fit":
            raise UsageError(f"{self._folder.id} is not a fit, so name the model to load into: run.load(model).")
        if model is None:
            self.definitions()
            model = self.model
        if not hasattr(model, "load_state_dict"):
            raise UsageError(f'load takes a model first, not {model!r:.40}: run.load(checkpoint="best").')
        loaded = self.read_checkpoint(path)
        if "objects" in loaded and "state_dict" not in loaded:
            if "model" not in loaded["objects"]:
                raise UsageError(f"{path.name} holds no model: name it in job.steps(..., model=model).")
            loaded = {"state_dict": loaded["objects"]["model"]}
        inner = uncompiled(model) if self._history.spec.kind == "fit" else model  # as Lightning saves it
        if "layers" in self._history.memos and loaded.get("state_dict", {}).keys() - inner.state_dict().keys():
            weights.add_layers(inner, self.unpickle(self._folder.layers))
        weights.put(inner, loaded if "state_dict" in loaded else {"state_dict": loaded}, path.name)
        return model

    def result(self) -> Any:
        self._folder.require_own()
        history = self._history
        if history.spec.kind == "fit":
            return self._trained_model()
        if "result" not in history.memos:
            return None
        value = self.unpickle(self._folder.path / history.memos["result"])
        return self._take_from_cell(value) if history.spec.kind == "cell" else value

    def _take_from_cell(self, kept: dict[str, Any]) -> Any:
        (vars(sys.modules["__main__"]) if self.namespace is None else self.namespace).update(kept["out"])
        self.were_assigned = True
        if lost := [f"{name} did not come back: {why}." for name, why in kept["lost"].items()]:
            raise RunFailed(" ".join([*lost, *[f"{', '.join(kept['out'])} did."] * bool(kept["out"])]))
        return kept["value"]

    def unpickle(self, path: Path) -> Any:
        with code_copy.borrowed(self._folder.code):
            try:
                return results.load(path, self.definitions, packing.recompiler_for(self._folder))
            except (FileNotFoundError, EOFError, pickle.UnpicklingError, IndexError) as error:
                raise UsageError(f"{path} or its payload is missing or damaged ({error}).") from error

    def _trained_model(self) -> Any:
        from notebook_slurm.client import weights

        if self.weights_as_submitted and weights.user_changed(self.model, self.weights_as_submitted):
            print(
                f"The model's weights have changed since {self._folder.id} was submitted, so they are left as they"
                " are, and this result is a trained copy. run.load() overwrites them."
            )
            return self.load(self.unpack().work["model"], "last")
        return self.load(None, "last")
