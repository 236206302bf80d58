"""The threads that watch runs outlive an error in what they call."""

import os
import threading
from pathlib import Path

import pytest

from notebook_slurm.client.watching import change_detector
from notebook_slurm.client.watching.tracker import Tracker
from notebook_slurm.client.watching.watcher import Watcher
from notebook_slurm.lifecycle.events import DeclaredEnd, Submission
from notebook_slurm.lifecycle.kinds import Kind
from notebook_slurm.lifecycle.states import State
from notebook_slurm.store.folder import RunFolder, Spec
from tests.support.cluster import until


def being_submitted(name):
    (folder := RunFolder(Path(name).absolute())).create()
    folder.write_spec(Spec(name, Kind.FUNCTION, ".", "python"))
    folder.add_request(Submission(1, {"local": True}, "host", nodes=1, tasks=1, gpus=0, continues=None))
    return Tracker(folder)


@pytest.mark.parametrize("error", [RuntimeError, SystemExit])
@pytest.mark.parametrize("where", ["reading", "drawing"])
def test_an_error_in_one_run_is_logged_and_the_others_are_still_followed(error, where, monkeypatch, caplog):
    def fail():
        raise error("broken")

    watcher, broken, sound = Watcher(), being_submitted("broken"), being_submitted("sound")
    broken.listeners.append(fail)
    if where == "reading":
        monkeypatch.setattr(broken, "refresh", fail)
    watcher.watch(broken)
    watcher.watch(sound)
    until(lambda: f"{error.__name__}: broken" in caplog.text, timeout=10)
    monkeypatch.undo()
    for tracker in (broken, sound):
        tracker.folder.add_request(DeclaredEnd(1, State.CANCELLED, "", by_user=True))
    until(lambda: not sound.is_live and not broken.is_live, timeout=10)


def test_changes_are_still_noticed_after_an_error_in_a_callback(monkeypatch):
    monkeypatch.setattr(change_detector, "_SECONDS", 0.01)
    detector, has_failed, has_noticed = change_detector.ChangeDetector(), threading.Event(), threading.Event()

    def fail():
        has_failed.set()
        raise RuntimeError

    for callback, is_called in ((fail, has_failed), (has_noticed.set, has_noticed)):
        detector.watch(callback, [file := Path("file").absolute()])
        file.touch()
        os.utime(file, (file.stat().st_mtime + 10 * has_failed.is_set(),) * 2)
        assert is_called.wait(10)
