"""`nbslurm clean`, full disks and damaged folders."""

import io
import os
import shutil
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import notebook_slurm as ns
from notebook_slurm.client import cleaning
from notebook_slurm.client.watching import trackers
from notebook_slurm.ui.cli import main
from tests.support.cluster import until


@pytest.fixture
def clean(capsys):
    def call(*words, status=0):
        capsys.readouterr()
        trackers._known.clear()  # as in a new process
        assert main.main(["clean", *map(str, words)]) == status
        return "".join(capsys.readouterr())

    return call


def held(value, **options):
    return ns.submit(len, np.full(200_000, value), hold=True, **options)


def ended(value, how="cancel", days=40):
    getattr(run := held(value), how)()
    until(lambda: run.path not in cleaning.with_jobs())
    for journal in run.path.glob("*.jsonl"):
        os.utime(journal, (time.time() - days * 86400,) * 2)
    return run


def data_values():
    return sorted(np.fromfile(path, int)[0] for path in Path("slurm_runs").glob(".data-*/*"))


def test_clean_frees_what_is_old_and_unused_and_nothing_else(cluster, clean, monkeypatch):
    old, shares_data, linked, new = ended(1), ended(2), ended(3), ended(3, days=1)
    live, paused, damaged, removed = held(2), ended(4, "pause"), ended(5), ended(6)
    shutil.rmtree(removed.path)
    (damaged.path / "run.json").write_text("{")
    (linked.path / "payload.pkl").unlink()
    (linked.path / "payload.pkl").hardlink_to(new.path / "payload.pkl")
    (outside := Path("slurm_runs/my data")).mkdir()
    (outside / "payload.pkl").write_text("mine")
    (old.path / "code/data").symlink_to(outside.absolute())
    (old.path / "code/file").symlink_to(outside.absolute() / "payload.pkl")
    before = sorted(Path().rglob("*"))

    shown = clean()
    assert sorted(Path().rglob("*")) == before
    assert [run for run in (old, shares_data, linked) if f"{run.path}  (cancelled, 40d old)" not in shown] == []
    assert "3.2 MB" in shown and "unused data files: 2" in shown and "With --yes" in shown
    assert f"Keeping {paused.id}, 40d old: it is paused" in shown
    assert f"Keeping {damaged.id}, 40d old: it is damaged" in shown
    assert "with its unit" in clean("--older-than", "30", status=1)
    assert "it is pending; cancel it first" in clean(live.id, "--yes", status=1)

    assert "Freed" in clean("--yes")
    assert set(Path("slurm_runs").glob("[!.]*")) == {
        outside,
        *(Path("slurm_runs", run.id) for run in (new, live, paused, damaged)),
    }
    assert (outside / "payload.pkl").read_text() == "mine"
    assert data_values() == [2, 3, 4, 5]

    for answer in ("\n", "y\n"):
        assert paused.path.exists()
        monkeypatch.setattr(sys, "stdin", type("Terminal", (io.StringIO,), {"isatty": lambda _: True})(answer))
        assert "[y/N]" in clean(paused.id, damaged.id)
    assert data_values() == [2, 3]
    (live.path / "run.json").write_text("")
    assert "its job has not ended" in clean(live.id, "--yes", status=1)
    assert "Freed" in clean("--older-than=12h", "-y")
    assert data_values() == [2]


def test_clean_leaves_what_came_into_use_after_it_looked(cluster, clean):
    resumed, gone = ended(1), ended(2)
    shutil.rmtree(gone.path)
    plan = cleaning.plan([], 0)
    assert (list(plan.runs), len(plan.data)) == ([resumed.path], 2)
    resumed.resume()
    is_halfway, may_finish = threading.Event(), threading.Event()

    class Slow:
        def __reduce__(self):
            is_halfway.set(), may_finish.wait()
            return int, ()

    submission = threading.Thread(target=lambda: ns.submit(print, np.full(200_000, 2), Slow(), hold=True))
    submission.start()
    try:
        assert is_halfway.wait(60)
        assert len(cleaning.carry_out(plan)) == 2
        assert "a run is being submitted" in clean("--yes", "--older-than", "0s")
    finally:
        may_finish.set(), submission.join()
    assert data_values() == [1, 2]
    assert [run.state for run in ns.runs()] == ["pending"] * 2


def test_a_full_disk_and_a_damaged_payload_are_named_and_harm_no_other_run(cluster, clean, monkeypatch):
    monkeypatch.setenv("NOTEBOOK_SLURM_ROOT", str(root := cluster.small / "cleaning"))
    try:
        whole, cut, lacking = held(1), held(1), held(2)
        before = sorted(root.rglob("*"))
        with pytest.raises(ns.UsageError, match=r"No space left on device\. Free space with `nbslurm clean`"):
            ns.submit(print, np.full(200_000, 1), np.full(200_000, 3), np.zeros(5_000_000))
        assert sorted(root.rglob("*")) == before
        os.truncate(cut.path / "payload.pkl", 100)
        for path in [*root.glob(".data-*/*"), *lacking.path.glob("data/*")]:
            if np.fromfile(path, int)[0] == 2:
                path.unlink()
        for run in (whole, cut, lacking):
            run.requeue(hold=False)
        for run, what in ((cut, "payload.pkl"), (lacking, f"A data file of {lacking.id}")):
            with pytest.raises(ns.RunFailed, match=f"{what} is missing or damaged"):
                run.result()
        assert whole.result() == 200_000

        until(lambda: not cleaning.with_jobs() & {whole.path, cut.path})
        with pytest.raises(OSError, match="No space"):
            (root / "filler").write_bytes(bytes(40_000_000))
        with pytest.raises(ns.UsageError, match="No space left"):
            cut.resume()
        assert "Freed" in clean(whole.id, cut.id, "--yes")
        assert [run.id for run in ns.runs()] == [lacking.id]
    finally:
        shutil.rmtree(root)
