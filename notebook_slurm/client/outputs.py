"""Gives a run's result and weights, as objects of this process."""

import pickle
import sys
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from notebook_slurm.errors import RunFailed, UsageError
from notebook_slurm.lifecycle.states import State
from notebook_slurm.lifecycle.status import recorded_end
from notebook_slurm.payload import code_copy, packing, results, versions, weak
from notebook_slurm.payload.data.reading import Damaged
from notebook_slurm.payload.loading import untrusted
from notebook_slurm.payload.packing import Definition
from notebook_slurm.private.torch import uncompiled
from notebook_slurm.store import checkpoints
from notebook_slurm.store.history import StoredHistory

_LOAD_INTO_A_NEW_MODEL = "For its weights, make the model again and call run.load(model)."


class CannotUnpack(UsageError):
    """The payload is damaged, or this kernel's Python or libraries differ too much from those that made it."""


def _reference_to(definition: Definition) -> weak.Reference:
    """Keep a class, so that all results share it. Let a function go, since its closure may hold a model."""
    if isinstance(definition, type):
        return lambda: definition
    return weakref.ref(definition)


class Outputs:
    """Brings back what a run has made.

    The process that submitted the run assigns `originals`, `model` and `namespace`, and results go into those. A run
    stays known for as long as the process lives, so they are not kept alive from here. Whatever the user has dropped,
    or this process never had, is made again from the payload.
    """

    def __init__(self, history: StoredHistory) -> None:
        self._history = history
        self._folder = history.folder
        self._lock = threading.RLock()
        self._originals: list[weak.Reference] | None = None
        self._model: weak.Reference = lambda: None
        self._submodules: dict[str, weak.Reference] = {}  # of the model that was submitted, by name; its own is ""
        self._namespace: weak.Reference = lambda: vars(sys.modules["__main__"])
        self.were_assigned = False  # whether a cell's `out` variables have been put into the namespace
        self.weights_as_submitted: str | None = None

    @property
    def originals(self) -> Sequence[Definition | None]:
        """The classes and functions that travelled in the payload, with None for a function that has been freed."""
        return [reference() for reference in self._originals or []]

    @originals.setter
    def originals(self, definitions: Sequence[Definition]) -> None:
        self._originals = [_reference_to(definition) for definition in definitions]

    @property
    def model(self) -> Any:
        """The fit's model: the notebook's while the user has it, and otherwise one as it was submitted."""
        with self._lock:
            model = self._model()
            if model is None:
                model = self._rebuild().work["model"]
                self._model = weakref.ref(model)
            return model

    @model.setter
    def model(self, model: Any) -> None:
        self._model = weakref.ref(model)
        self._submodules = {name: weakref.ref(module) for name, module in model.named_modules()}

    @property
    def namespace(self) -> dict[str, Any] | None:
        """Where a cell's `out` variables go, or None if the user has dropped the dict that they gave."""
        namespace: dict[str, Any] | None = self._namespace()
        return namespace

    @namespace.setter
    def namespace(self, namespace: dict[str, Any]) -> None:
        self._namespace = weak.reference(namespace)

    def unpack(self, originals: Sequence[Definition | None] = ()) -> packing.Payload:
        """Return the work as it was submitted. Its classes and functions are copies, apart from the `originals`."""
        try:
            with code_copy.borrowed(self._folder.code):
                # Globals of its own, so that none of the notebook's names is touched.
                return packing.load(self._folder, {"__name__": "__main__"}, originals=originals)
        except Damaged as error:
            advice = f" {_LOAD_INTO_A_NEW_MODEL}" if self._history.checkpoints else ""
            raise CannotUnpack(f"{error}{advice}") from None
        except UsageError:
            raise
        except Exception as error:  # unpickling runs the code of any library
            python = self._history.spec.versions.get(versions.PYTHON, "3.11")
            raise CannotUnpack(
                f"The classes of {self._folder.id}, which Python {python} submitted, cannot be loaded in this kernel"
                f" ({type(error).__name__}: {error}). {_LOAD_INTO_A_NEW_MODEL}"
            ) from error

    def _rebuild(self) -> packing.Payload:
        """Return the work as it was submitted, made of the definitions that this process has already."""
        with self._lock:
            originals = self.originals
            unpacked = self.unpack(originals)
            if originals:
                # A payload of format 1 or 2 always gives copies, but earlier results hold the classes that came first.
                pairs = zip(originals, unpacked.definitions, strict=True)
                unpacked.definitions = [copy if original is None else original for original, copy in pairs]
            self.originals = unpacked.definitions
            return unpacked

    def definitions(self) -> list[Definition]:
        """Return all the classes and functions that travelled in the payload."""
        with self._lock:
            originals = self.originals
            alive = [definition for definition in originals if definition is not None]
            if self._originals is not None and len(alive) == len(originals):
                return alive
            return self._rebuild().definitions if self._folder.payload.exists() else []

    def _definition_at(self, index: int) -> Definition:
        original: Definition | None = self._originals[index]() if self._originals else None
        return self.definitions()[index] if original is None else original

    def _definitions_for_checkpoint(self) -> Sequence[Definition | None]:
        """Return the definitions that can be had. A checkpoint's weights load without the others."""
        if self._originals is not None:
            return self.originals
        try:
            return self.definitions()
        except CannotUnpack:
            return []

    def locate(self, recorded: str) -> Path:
        """Return where a path that the job recorded is now, since the run's folder may have been moved or copied."""
        path = Path(recorded)
        is_in_a_folder_of_the_users = path.exists() and not untrusted.is_from_own_run(path)
        if is_in_a_folder_of_the_users or path.is_relative_to(self._folder.path):
            return path
        # The folder may have had any name and place, so each ending of the path is tried, the longest first.
        candidates = (self._folder.path.joinpath(*path.parts[start:]) for start in range(1, len(path.parts)))
        return next((candidate for candidate in candidates if candidate.exists()), path)

    def find(self, checkpoint: str | Path) -> Path:
        """Return the file that "last", "best" or a path stands for."""
        history = self._history
        if checkpoint == "last":
            if not history.checkpoints:
                raise UsageError(f"{self._folder.id} has no checkpoint yet; run.checkpoint() makes one.")
            return checkpoints.location(self._folder, list(history.checkpoints.values())[-1])
        best = history.best_checkpoint
        if checkpoint == "best" and best is None:
            raise UsageError(
                f"{self._folder.id} has no best checkpoint: that takes a Trainer with"
                ' ModelCheckpoint(monitor="val_loss") among its callbacks, and one validation.'
            )
        is_best = checkpoint == "best" or str(checkpoint) == best
        path = self.locate(str(best)) if is_best else Path(checkpoint).expanduser()
        if not path.exists():
            raise UsageError(f'There is no checkpoint at {path}. Name "last", "best" or one of run.checkpoints.')
        if path.stat().st_uid != self._folder.path.stat().st_uid:
            raise UsageError(f"{path} belongs to another user, so it is not loaded.")
        return path

    def read_checkpoint(self, path: Path) -> dict[str, Any]:
        """Return a checkpoint's content, on the CPU."""
        # A ModelCheckpoint may keep its best file anywhere.
        is_trusted = untrusted.is_trusted(path) or str(path) == self._history.best_checkpoint
        with code_copy.borrowed(self._folder.code):
            return results.load_checkpoint(path, self._definitions_for_checkpoint, is_trusted)

    def load(self, model: Any, checkpoint: str | Path) -> Any:
        """Put a checkpoint's weights into the model, or into the fit's own if that is None, and return the model."""
        self._folder.require_own()
        path = self.find(checkpoint)
        if model is not None:
            return self._load_into(model, path)
        if not self._history.traits.result_is_model:
            raise UsageError(f"{self._folder.id} is not a fit, so name the model to load into: run.load(model).")
        model = self._load_into(self.model, path)
        self._copy_weights(model, self._submodules_outside(model))
        return model

    def _load_into(self, model: Any, path: Path) -> Any:
        from notebook_slurm.client import weights

        if not hasattr(model, "load_state_dict"):
            raise UsageError(f'load takes a model first, not {model!r:.40}: run.load(checkpoint="best").')
        loaded = self.read_checkpoint(path)
        if "objects" in loaded and "state_dict" not in loaded:
            if "model" not in loaded["objects"]:
                raise UsageError(f"{path.name} holds no model: name it in job.steps(..., model=model).")
            loaded = {"state_dict": loaded["objects"]["model"]}
        inner = uncompiled(model) if self._history.traits.result_is_model else model  # as Lightning saves it
        if self._history.has_saved_layers and loaded.get("state_dict", {}).keys() - inner.state_dict().keys():
            weights.add_layers(inner, self.unpickle(self._folder.layers))
        weights.put(inner, loaded if "state_dict" in loaded else {"state_dict": loaded}, path.name)
        return model

    def _submodules_outside(self, model: Any) -> dict[str, Any]:
        """Return the submodules that have outlived the submitted model, as `backbone` in `ns.fit(Net(backbone))`."""
        found: dict[str, Any] = {}
        if "" in self._submodules and self._submodules[""]() is not None:  # the submitted model itself is alive
            return found
        names = dict(model.named_modules()).keys()
        for name, reference in self._submodules.items():  # each comes before its own submodules
            module = reference()
            if module is not None and name in names and not name.startswith(tuple(f"{outer}." for outer in found)):
                found[name] = module
        return found

    @staticmethod
    def _copy_weights(model: Any, submodules: dict[str, Any]) -> None:
        from notebook_slurm.client import weights

        for name, module in submodules.items():
            weights.copy(model.get_submodule(name), module)

    def result(self) -> Any:
        """Return what a run that has succeeded gives back. A script and a session give nothing."""
        self._folder.require_own()
        history = self._history
        if history.traits.result_is_model:
            return self._trained_model()
        if not history.traits.must_leave_result:
            return None
        if history.result is None:
            raise RunFailed(self._explain_missing_result())
        value = self.unpickle(self._folder.path / history.result)
        return self._take_from_cell(value) if history.traits.assigns_variables else value

    def _explain_missing_result(self) -> str:
        history = self._history
        status = recorded_end(history)
        if status is not None and status.state is State.STOPPED:
            text = f"{self._folder.id} was stopped before it had a result. run.resume() runs it to its end."
        else:
            text = f"{self._folder.id} ended without recording a result. Submit it again to get one."
        if history.checkpoints:
            text += " run.checkpoints lists what it has saved."
        return f"{text} Its logs are in {self._folder.logs}."

    def _take_from_cell(self, kept: dict[str, Any]) -> Any:
        """Put the cell's `out` variables into the namespace, and return the value of its last expression."""
        if (namespace := self.namespace) is not None:
            namespace.update(kept["out"])
        self.were_assigned = True
        if kept["lost"]:
            sentences = [f"{name} did not come back: {why}." for name, why in kept["lost"].items()]
            if kept["out"]:
                sentences.append(f"{', '.join(kept['out'])} did.")
            raise RunFailed(" ".join(sentences))
        return kept["value"]

    def unpickle(self, path: Path) -> Any:
        """Return the object in a file that the job wrote with `results.dump`."""
        with code_copy.borrowed(self._folder.code):
            try:
                return results.load(path, self._definition_at, packing.recompiler_for(self._folder))
            except (FileNotFoundError, EOFError, pickle.UnpicklingError, IndexError) as error:
                raise UsageError(f"{path} or its payload is missing or damaged ({error}).") from error

    def _trained_model(self) -> Any:
        """Return the model with its last weights. No weights that the user has made since are overwritten."""
        from notebook_slurm.client import weights

        path, model = self.find("last"), self._model()
        if model is None:
            return self._trained_new_model(path)
        if self.weights_as_submitted and weights.user_changed(model, self.weights_as_submitted):
            self._say_that_weights_are_left()
            return self._load_into(self._rebuild().work["model"], path)
        return self._load_into(model, path)

    def _trained_new_model(self, path: Path) -> Any:
        from notebook_slurm.client import weights

        model = self.model
        submodules = self._submodules_outside(model)
        unchanged = {
            name: module
            for name, module in submodules.items()
            if not weights.user_changed(module, weights.fingerprint(model.get_submodule(name)))
        }
        self._copy_weights(self._load_into(model, path), unchanged)
        changed = submodules.keys() - unchanged.keys()
        if any(
            weights.fingerprint(submodules[name]) != weights.fingerprint(model.get_submodule(name)) for name in changed
        ):
            self._say_that_weights_are_left()
        return model

    def _say_that_weights_are_left(self) -> None:
        print(
            f"The model's weights have changed since {self._folder.id} was submitted, so they are left as they"
            " are, and this result is a trained copy. run.load() overwrites them."
        )
