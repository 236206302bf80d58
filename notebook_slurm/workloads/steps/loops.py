"""Runs the `job.steps` loops of an attempt, and passes through those that an earlier attempt finished."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from notebook_slurm.errors import UsageError
from notebook_slurm.lifecycle.events import Checkpoint
from notebook_slurm.lifecycle.messages import AfterSave, CheckpointDetails, SaveOrder
from notebook_slurm.lifecycle.states import Cause
from notebook_slurm.payload import weak
from notebook_slurm.resume import gpus, verify
from notebook_slurm.runtime.worker.link import Interrupted, Link
from notebook_slurm.store import checkpoints
from notebook_slurm.store.files.patience import SERVER_FAULTS, is_missing, patiently
from notebook_slurm.store.folder import part_of
from notebook_slurm.store.metrics import ProgressReport
from notebook_slurm.workloads.steps.named_objects import NamedObjects, outline_of

_SUFFIX = ".pt"
_MOST_LOOPS_AFTER_STOP = 10_000
_ENDS_ARE_KEPT = (
    "the end of each job.steps loop is kept until the run completes, because the code between the loops runs again"
    " after an interruption and needs it. A single loop over all epochs keeps only two checkpoints"
)
_SAW_LATER_STATE = (
    "the code between earlier job.steps loops runs again with a later loop's state, since their own ends are gone,"
    " so what it computes may differ unless it is named in job.steps"
)


@dataclass
class _Series:
    """Loops that go on training the same objects, such as one for each epoch."""

    first_loop: int
    references: dict[str, weak.Reference]
    outline: str = ""  # of the objects, when a loop last left them
    ends: dict[Path, int] = field(default_factory=dict)  # the newest that are saved, oldest first, with their loops

    def objects(self) -> dict[str, Any]:
        return {name: reference() for name, reference in self.references.items()}

    def is_alive(self) -> bool:
        return all(value is not None for value in self.objects().values())

    def has_exactly(self, named: Mapping[str, Any]) -> bool:
        own = self.objects()
        return own.keys() == named.keys() and all(own[name] is named[name] for name in named)

    def shares_an_object_with(self, named: Mapping[str, Any]) -> bool:
        return not set(map(id, self.objects().values())).isdisjoint(map(id, named.values()))


class _Loop(NamedTuple):
    """One call of `job.steps`."""

    number: int  # from 0, in the order in which the work's loops begin
    objects: NamedObjects
    series: _Series


class _End(NamedTuple):
    """The end of a loop, ready to be saved."""

    loop: int
    step: int
    series: _Series
    path: Path
    write: Callable[[Path], object]


def _series_key(loop: int) -> str:
    return f"first loop of the series of loop {loop}"


class Loops:
    """The `job.steps` loops of one attempt. Their steps are counted on from one loop to the next.

    Each loop is saved as it ends. A later attempt runs the work from the top, and passes through each loop that had
    ended by restoring that end. If the end is gone, it restores a later state of the same series. If there is none, it
    runs the loop again. The history tells of both, unless code_between.py shows that nothing looks at that end. Such
    ends are dropped at once, and the others, but for the last two of a series, when the run has completed.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._last_number = -1
        self._saves = 0
        self._open_series: list[_Series] = []
        self._ignored_ends: set[int] = set()  # the loops whose end no code looks at
        self._has_explained_ends = link.attempt.number > 1 or link.rank != 0
        self._loops_after_stop = 0
        self._left_early: _End | None = None
        self._damage: dict[str, str | None] = {}  # by checkpoint
        # What makes this attempt inexact, as found on the way to the checkpoint that it resumes from.
        self._differing: list[str] = []
        self._doubts: list[str] = []

    def run(self, count: int, named: Mapping[str, Any], is_end_ignored: bool) -> Iterator[int]:
        """Yield the steps of the next loop that are still to be done."""
        link, objects = self._link, NamedObjects(named)
        self._announce_loop_left_early()
        self._last_number += 1
        number = self._last_number
        link.counts_steps = True
        if is_end_ignored:
            self._ignored_ends.add(number)
        if link.stopped:
            self._count_loop_after_stop()
        checkpoint = self._checkpoint_for(number)
        loop = _Loop(number, objects, self._join_series(number, named, is_new=checkpoint is None))
        first = 0 if checkpoint is None else self._restore(checkpoint, loop)
        has_ended = checkpoint is not None and (checkpoint.cause is Cause.END_OF_LOOP or checkpoint.loop > number)
        link.shows_later_state = checkpoint is not None and checkpoint.loop > number and not is_end_ignored
        if link.stopped or has_ended:
            self._note_outlines(named)
            return
        link.announce_loop()
        total = link.step + count - first
        for step in range(first, count):
            objects.between_steps()
            if order := link.save_order():
                write = functools.partial(verify.write, self._state(objects, step))
                after_save = link.save(order, self._new_path(), write, CheckpointDetails(link.step, loop=number))
                if after_save is AfterSave.EXIT:
                    raise Interrupted
                if after_save is AfterSave.STOP:
                    link.stopped = True
                    return
            link.step += 1
            try:
                yield step
            except GeneratorExit:
                # If a variable held this generator while a later loop began, the objects are no longer at its end.
                if number == self._last_number:
                    self._note_outlines(named)
                    self._left_early = self._write_unannounced(loop, count)
                raise
            if link.rank == 0:
                link.metrics.progress = ProgressReport(link.step, total)
        self._note_outlines(named)
        write = functools.partial(verify.write, self._state(objects, count))
        self._save_end(_End(number, link.step, loop.series, self._new_path(), write))

    def _count_loop_after_stop(self) -> None:
        """After Stop every loop is empty, so code that repeats one until it has got somewhere would never end."""
        self._loops_after_stop += 1
        if self._loops_after_stop > _MOST_LOOPS_AFTER_STOP:
            if self._link.rank == 0:
                self._link.note(f"the work began {_MOST_LOOPS_AFTER_STOP:,} more loops after Stop, so it was ended")
            raise Interrupted

    # Which series a loop belongs to.

    def _recorded_first_loop(self, number: int) -> int:
        recorded = self._link.recall(_series_key(number))
        return number if recorded is None else int(recorded)

    def _join_series(self, number: int, named: Mapping[str, Any], is_new: bool) -> _Series:
        """Return the loop's series. A loop that an earlier attempt saved stays in the series that it had then."""
        link = self._link
        # Weights that were made anew between two loops, as in a search that uses one model, end their series.
        self._open_series = [
            series
            for series in self._open_series
            if series.is_alive()
            and not (series.shares_an_object_with(named) and series.outline != outline_of(series.objects()))
        ]
        same = next((series for series in self._open_series if series.has_exactly(named)), None)
        if is_new:
            first_loop = same.first_loop if same else number
            if link.rank == 0 and first_loop != self._recorded_first_loop(number):
                link.remember(_series_key(number), first_loop)
            ends = same.ends if same else {}
        else:
            first_loop = self._recorded_first_loop(number)
            earlier = (end for end in self._ends_of(first_loop) if end.loop <= number)
            ends = {checkpoints.location(link.folder, end): end.loop for end in earlier}
        joined = _Series(first_loop, {name: weak.reference(value) for name, value in named.items()}, ends=ends)
        self._open_series = [*(series for series in self._open_series if series is not same), joined]
        return joined

    def _note_outlines(self, named: Mapping[str, Any]) -> None:
        for series in self._open_series:
            if series.shares_an_object_with(named) or not series.references:
                series.outline = outline_of(series.objects())

    # Resuming.

    def _ends_of(self, first_loop: int) -> list[Checkpoint]:
        """Return the ends of a series that earlier attempts have kept, by loop, and the newer of two first."""
        saved = reversed(self._link.history.checkpoints.values())
        ends = (
            end for end in saved if end.cause is Cause.END_OF_LOOP and self._recorded_first_loop(end.loop) == first_loop
        )
        return sorted(ends, key=lambda end: end.loop)

    def _own_file(self, checkpoint: Checkpoint) -> str:
        names = list(checkpoint.files)
        return names[self._link.rank % len(names)]

    def _is_whole(self, checkpoint: Checkpoint) -> bool:
        """Return whether this rank's file is undamaged. The attempt began by checking the one that it resumes from."""
        if checkpoint.name not in self._damage and checkpoint is not self._link.resumes:
            name = self._own_file(checkpoint)
            own_part = msgspec.structs.replace(checkpoint, files={name: checkpoint.files[name]})
            self._damage[checkpoint.name] = patiently(lambda: checkpoints.damage(self._link.folder, own_part))
        return self._damage.get(checkpoint.name) is None

    def _checkpoint_for(self, number: int) -> Checkpoint | None:
        """Return the checkpoint that the loop is restored from, or None if it is to run from its first step."""
        link, newest = self._link, self._link.resumes
        if newest is None or newest.loop < number:
            return None
        if newest.loop == number:
            return newest
        first_loop = self._recorded_first_loop(number)
        # Not one that the user asked for long ago: its old `best` would let the code between loops overwrite files.
        candidates = [end for end in self._ends_of(first_loop) if number <= end.loop <= newest.loop]
        if self._recorded_first_loop(newest.loop) == first_loop:
            candidates.append(newest)
        folder = link.folder.checkpoints
        candidates = [each for each in candidates if not any(is_missing(folder / name) for name in each.files)]
        found = next(filter(self._is_whole, candidates), None)
        if found is None and candidates and link.world_size > 1:
            # The other ranks have read only their own files, and will not run the loop again.
            paths = " ".join(str(folder / name) for each in candidates for name in each.files)
            raise UsageError(
                f"The saved end of loop {number + 1} of job.steps is damaged ({self._damage[candidates[0].name]})."
                f" To run that loop again, delete these files and resume: {paths}"
            )
        if found is None and self._had_ended(number):
            self._add_doubt(
                f"loop {number + 1} of job.steps runs again, because no whole checkpoint of its end is there"
            )
        elif found is not None and found.loop > number and number not in self._ignored_ends:
            self._add_doubt(_SAW_LATER_STATE, is_of_this_rank_alone=found is not candidates[0])
        return found

    def _had_ended(self, number: int) -> bool:
        """Return whether a later loop was saved. A cell's fits have checkpoints too, which say nothing of loops."""
        saved = self._link.history.checkpoints.values()
        return any(each.loop > number and each.name.endswith(_SUFFIX) for each in saved)

    def _add_doubt(self, doubt: str, is_of_this_rank_alone: bool = False) -> None:
        """Tell of it at once too, since the work may take another way and never come to its newest checkpoint."""
        if doubt not in self._doubts:
            self._doubts.append(doubt)
            if self._link.rank == 0 or is_of_this_rank_alone:
                self._link.note(doubt)

    def _restore(self, checkpoint: Checkpoint, loop: _Loop) -> int:
        """Restore the loop's objects, and return the step that the checkpoint goes on with."""
        link, objects = self._link, loop.objects
        path = link.folder.checkpoints / self._own_file(checkpoint)
        devices = objects.devices()
        saved = _load(path, devices)
        if devices == [gpus.CPU] and saved["random"].keys() & gpus.KINDS:  # it had started a GPU by then
            devices = objects.devices(has_used_a_gpu=True)
            saved = _load(path, devices)
        self._differing += objects.restore(saved)
        link.step = checkpoint.step
        if checkpoint.loop == loop.number:
            self._last_number = saved.get("last_loop", loop.number)  # loops inside this one are not begun again
            if checkpoint is link.resumes:
                now = verify.conditions(link.world_size, devices[0])
                differing = verify.differences(saved["conditions"], now) + self._differing
                if link.rank == 0 or differing:
                    link.note(
                        verify.describe_resume(checkpoint.step, differing, saved.get("doubts", []) + self._doubts)
                    )
        return int(saved["next"])

    # Saving.

    def _new_path(self) -> Path:
        link = self._link
        self._saves += 1
        rank = f"-rank{link.rank}" if link.rank else ""
        return link.folder.checkpoints / f"step-{link.step}-a{link.attempt.number}.{self._saves}{rank}{_SUFFIX}"

    def _state(self, objects: NamedObjects, next_step: int) -> dict[str, Any]:
        conditions = verify.conditions(self._link.world_size, objects.devices()[0])
        return objects.capture() | {"next": next_step, "last_loop": self._last_number, "conditions": conditions}

    def _save_end(self, end: _End) -> None:
        link = self._link
        link.flush()
        # An end that could not be saved has no file. The last one that has stays, in case this one gets damaged.
        earlier = [(path, loop) for path, loop in end.series.ends.items() if _may_exist(path)]
        # Only its own end says how many loops lay inside a loop, so such an end takes the place of none.
        has_inner_loops = self._last_number != end.loop
        outdated = [] if has_inner_loops else earlier[:-1]
        end.series.ends.clear()
        end.series.ends.update([*earlier[len(outdated) :], (end.path, end.loop)])
        details = CheckpointDetails(
            end.step,
            keep=True,
            loop=end.loop,
            replaces=tuple(path.name for path, loop in outdated if loop in self._ignored_ends),
            outdates=tuple(path.name for path, loop in outdated if loop not in self._ignored_ends),
        )
        if details.outdates and not self._has_explained_ends:
            self._has_explained_ends = True
            link.note(_ENDS_ARE_KEPT)
        link.save(SaveOrder(Cause.END_OF_LOOP, loop=end.loop), end.path, end.write, details)

    def _write_unannounced(self, loop: _Loop, count: int) -> _End:
        """Write the end of a loop that is being left. Only a next loop shows that this was a break, not an error."""
        path = self._new_path()
        part = part_of(path)
        write: Callable[[Path], object] = part.replace
        try:
            verify.write(self._state(loop.objects, count), part)
        except (OSError, RuntimeError) as error:
            with suppress(OSError):  # the leader removes what is left at the end of the attempt
                part.unlink(missing_ok=True)
            # The leader records it as it does any failed save, and deletes the other ranks' files.
            write = functools.partial(_fail_to_write, error)
        return _End(loop.number, self._link.step, loop.series, path, write)

    def _announce_loop_left_early(self) -> None:
        if self._left_early is not None:
            end, self._left_early = self._left_early, None
            self._save_end(end)


def _load(path: Path, devices: list[torch.device]) -> Any:
    return patiently(lambda: verify.load(path, devices[0], devices), only=SERVER_FAULTS)


def _may_exist(path: Path) -> bool:
    """Tell without waiting for the storage, so that training goes on while it is away."""
    try:
        return path.exists()
    except OSError:
        return True


def _fail_to_write(error: Exception, path: Path) -> None:
    raise error


loops_of = functools.cache(Loops)
