"""The run folder's files, and what is made of them."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import notebook_slurm as ns
from notebook_slurm.lifecycle.status import JobState, JobView, current_status
from notebook_slurm.store import usage
from notebook_slurm.store.displays import Displays
from notebook_slurm.store.files import lines
from notebook_slurm.store.folder import FORMAT, RunFolder
from notebook_slurm.store.history import StoredHistory
from notebook_slurm.ui.cli import main
from tests.support.folders import FORMATS, released_copy


@pytest.fixture
def released():
    return released_copy()


def test_format_1_opens_whole(released):
    from tests.training import Net

    run = ns.attach("net")
    assert (run.state, run.attempt, run.step) == ("completed", 2, 24)
    assert "resumed exactly at step 4" in run.history
    assert list(run.metrics["step"]) == list(range(1, 25))
    assert "val_loss" in run.logs()
    assert [int(run.load(Net(), path).layers[1].num_batches_tracked) for path in run.checkpoints] == [4, 24]
    assert run.result().layers[1].num_batches_tracked == 24


@pytest.mark.slow
def test_a_paused_run_of_format_1_resumes(released):
    events = (released / "events.jsonl").read_text().splitlines(keepends=True)[:7]
    (released / "events.jsonl").write_text("".join(events).replace('"requeuing"', '"paused"'))
    spec = json.loads((released / "run.json").read_text())
    here = {"cwd": os.getcwd(), "python": sys.executable, "import_paths": [str(FORMATS.parents[1])]}
    (released / "run.json").write_text(json.dumps(spec | here))
    for folder in ("jobs", "code"):  # git keeps no empty ones
        (released / folder).mkdir()
    (released / "train-0-3").touch()  # where it was interrupted
    run = ns.attach("net")
    run.resume()
    assert run.result().layers[1].num_batches_tracked == 24
    assert list(run.metrics["step"]) == list(range(1, 25))
    assert run.history[-2].startswith("resumed")


def test_format_2_opens_whole():
    released_copy("fork-0002", format=2)
    run = ns.attach("fork-0002")
    assert (run.state, run.attempt, run.step, run.tracker.history.spec.parent[1]) == ("completed", 2, 24, 12)
    assert {"forked at step 12, with learning rate 0.00886", "resumed exactly at step 16"} <= set(run.history)
    assert list(run.metrics["step"]) == list(range(13, 25))
    assert run.result().layers[1].num_batches_tracked == 24
    shown = Displays(run.tracker.folder)
    assert [shown.read(name)["data"]["text/markdown"] for name in shown.names()] == ["done"]
    assert usage.latest(run.tracker.folder).cpu_seconds > 0


def test_a_newer_format_or_a_damaged_folder_is_named_and_hides_no_other(released):
    spec = json.loads((released / "run.json").read_text())
    for name, text in {"newer-0002": json.dumps(spec | {"format": FORMAT + 1}), "damaged-0003": "{"}.items():
        Path(shutil.copytree(released, released.with_name(name)), "run.json").write_text(text)
    assert [run.id for run in ns.runs()] == ["net-0001"]
    with pytest.raises(ns.UsageError, match="upgrade notebook-slurm"):
        ns.attach("newer-0002")
    with pytest.raises(ns.UsageError, match=r"run\.json cannot be read"):
        ns.attach("damaged-0003")


@pytest.mark.parametrize(
    ("job", "state"),
    [
        (JobView("1", JobState.CONFIGURING), "running"),
        (JobView("1", JobState.COMPLETING), "running"),
        (JobView("1", JobState.PENDING, "BeginTime", restarts=2), "requeuing"),
    ],
)
def test_slurms_passing_states_are_not_endings(released, job, state):
    events = released / "events.jsonl"
    events.write_text(events.read_text().rpartition('{"type":"ended"')[0])
    assert current_status(StoredHistory(RunFolder(released)), job).state == state


def test_the_command_lists_and_shows(released, capsys):
    def output(*words):
        status = main.main(words)
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    assert output("ls").splitlines()[1].split()[:4] == ["net-0001", "completed", "local", "24"]
    assert json.loads(output("ls", "--json"))[0]["fraction"] == 1
    assert "resumed exactly at step 4" in output("show", "net")
    assert output("logs", "-f", "net") == output("logs", "net") == (released / "logs/rank-0.log").read_text()
    assert output("pause", "net") == "nbslurm: Cannot pause net-0001: the run is completed.\n"
    assert output("show", "nte").endswith("Did you mean net?\n")
    assert "Did you mean --nodes?" in output("resume", "net", "--node", "2")


def test_a_torn_line_loses_only_itself():
    path = Path("journal")
    follower = lines.Follower(path)
    path.write_bytes(b'{"a": 1}\n{"b":')
    assert follower.records() == [{"a": 1}]
    lines.append(path, {"c": 3})
    assert follower.records() == [{"c": 3}]
