"""Writing, indexing and reading a run's metrics, with no job."""

import errno
import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import tracemalloc
import types
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import notebook_slurm as ns
from notebook_slurm import job
from notebook_slurm.store.files import lines
from notebook_slurm.store.folder import RunFolder
from notebook_slurm.store.metrics import (
    Metrics,
    MetricsWriter,
    Progress,
    ProgressReport,
    Series,
    columns,
    indexing,
    journal,
    outlines,
)
from notebook_slurm.store.metrics import writer as writing
from notebook_slurm.store.metrics.frame import to_frame
from notebook_slurm.store.metrics.indexing import Indexer, TooLarge
from notebook_slurm.store.metrics.outlines import Outlines, saved_outlines
from tests.support.folders import released_copy


@pytest.fixture(autouse=True)
def only_explicit_flushes(monkeypatch):
    monkeypatch.setattr(MetricsWriter, "_keep_flushing", lambda self: None)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(journal, "BLOCK_BYTES", 256)


@pytest.fixture
def folder():
    (folder := RunFolder(Path("run").absolute())).create()
    return folder


@pytest.fixture
def notes():
    return []


@pytest.fixture
def writer(folder, notes):
    return MetricsWriter(folder.metrics, notes.append)


@pytest.fixture
def in_job(writer, monkeypatch):
    link = types.SimpleNamespace(rank=0, counts_steps=False, shows_later_state=False, step=0, metrics=writer)
    monkeypatch.setattr(job.link, "current", link)


def log_steps(writer, steps):
    for step in steps:
        writer.add(step, {"loss": float(step)})
        writer.progress = ProgressReport(step)
        writer.flush()


def logged(steps):
    return {"loss": [(step, step) for step in steps]}


def contents(metrics):
    metrics.refresh()
    return {
        name: list(zip(each.steps, each.values, strict=True)) for name, each in metrics.series.items() if each.steps
    }


def read(folder):
    return contents(Metrics(folder.metrics, Series))


def fail(*_, **__):
    raise OSError(errno.EIO, "Input/output error")


def test_metrics_keep_one_value_a_step_across_a_rewind(folder, writer):
    for step in (1, 2, 3, 4):
        writer.add(step, {"loss": step})
    writer.rewind(2)
    writer.add(2, {"loss": 20})
    writer.add(3, {"loss": math.inf})
    writer.flush()
    assert read(folder) == {"loss": [(1, 1), (2, 20), (3, math.inf)]}


STEP = st.integers(-2, 25)
ROW = st.dictionaries(st.sampled_from(["a", "b", "损失\n"]), st.floats(allow_nan=False), min_size=1)
ACTION = st.tuples(
    st.sampled_from(["add"] * 5 + ["flush", "old line", "rewind", "tear", "index", "new leader", "read"]), STEP, ROW
)


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(actions=st.lists(ACTION, min_size=20, max_size=80))
def test_every_reader_agrees_with_what_was_logged_in_any_order_and_format(small_blocks, actions):
    (folder := RunFolder(Path(tempfile.mkdtemp(dir="."), "run"))).create()
    writer, indexer, expected = MetricsWriter(folder.metrics), Indexer(folder), {}
    followers = [Metrics(folder.metrics, Series), Outlines(folder)]
    for action, step, row in actions:
        if action in ("add", "old line"):
            expected.update({(name, step): value for name, value in row.items()})
        if action == "add":
            writer.add(step, row)
            continue
        writer.flush()
        if action == "old line":
            series = {name: [[step, value]] for name, value in row.items()}
            lines.append(folder.metrics, {"time": 1, "progress": {}, "series": series})
        elif action == "rewind":
            writer.rewind(step)
            expected = {key: value for key, value in expected.items() if key[1] <= step}
        elif action == "tear":
            journal.append(folder.metrics, b'{"tables":[{"names":["a"],"steps":"AQ')
        elif action == "index":
            indexer.catch_up()
        elif action == "new leader":
            indexer = Indexer(folder)
        elif action == "read":
            for follower in followers:
                follower.refresh()
    writer.flush()
    by_name = {}
    for (name, step), value in sorted(expected.items()):
        by_name.setdefault(name, []).append((step, value))
    for reader in [*followers, Metrics(folder.metrics, Series), Outlines(folder)]:
        assert contents(reader) == by_name


def test_a_column_that_is_too_long_for_one_line_is_read_back_whole(folder, writer):
    for step in range(70_000):
        writer.add(step, {"loss": float(step)})
    writer.flush()
    assert read(folder) == logged(range(70_000))


def test_a_resumed_run_of_format_2_has_its_old_values_and_its_new_ones():
    folder = RunFolder(released_copy(format=2))
    run = ns.attach("net-0001")
    before = run.metrics.set_index("step")["train_loss_step"]
    writer = MetricsWriter(folder.metrics)
    writer.rewind(16)
    writer.add(17, {"train_loss_step": 5.0})
    writer.flush()
    assert run.metrics.set_index("step")["train_loss_step"].to_dict() == {**before.loc[:16], 17: 5}


def test_a_line_that_an_earlier_release_is_still_writing_is_read_once_it_is_whole(folder):
    reader, line = Metrics(folder.metrics, Series), b'{"time":1,"progress":{},"series":{"x":[[1,-Infinity]]}}\n'
    folder.metrics.write_bytes(line[:30])
    assert contents(reader) == {}
    folder.metrics.write_bytes(line)
    assert contents(reader) == {"x": [(1, -math.inf)]}


def test_the_outlines_of_format_2_spare_reading_the_journal(folder, small_blocks):
    folder.metrics.write_bytes(b"not read\n" * 100)
    folder.outlines.write_text(json.dumps({"offset": 900, "series": {"x": [[3, 0.5, 0.5, 1]], "rewound": []}}))
    assert contents(Outlines(folder)) == {"x": [(3, 0.5)]}


@pytest.mark.parametrize(
    "damage",
    [
        b"\0" * 600,
        b"[" * 20_000,
        b"\xff\xfe",
        b"7",
        b'{"tables":[{"names":["loss"],"steps":"AQAAAAAAAAA=","values":""}]}',
        b'{"series":{"loss":[[1e30,1]]}}',
        b'{"series":{"loss":[[10000000000000000000,1]]}}',
    ],
    ids=lambda damage: repr(damage[:40]),
)
def test_a_damaged_line_loses_only_itself(folder, writer, small_blocks, damage):
    log_steps(writer, [1])
    journal.append(folder.metrics, damage)
    log_steps(writer, [2])
    assert read(folder) == logged([1, 2])


@pytest.mark.parametrize("written", [0, 10, -1, None])
def test_a_write_that_fails_partway_loses_nothing(folder, writer, monkeypatch, written):
    append = journal.append
    with monkeypatch.context() as patch:
        patch.setattr(journal, "append", lambda path, data: fail(append(path, data[:written])))
        log_steps(writer, [1, 2, 3])
        assert not writer.flush()
    assert writer.flush()
    assert read(folder) == logged([1, 2, 3])


def test_five_minutes_of_a_failing_disk_lose_nothing(folder, writer, notes, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(journal, "append", fail)
        for step in range(round(300 / writing.FLUSH_SECONDS)):
            writer.add(step, {f"layer {number}": 1.0 for number in range(100)})
            writer.flush()
    writer.flush()
    assert ([len(points) for points in read(folder).values()], notes) == ([1500] * 100, [])


def test_past_the_memory_limit_the_oldest_values_are_dropped_and_counted(folder, writer, notes, monkeypatch):
    log_steps(writer, [1, 2])
    monkeypatch.setattr(writing, "MOST_UNWRITTEN_BYTES", 2000)
    with monkeypatch.context() as patch:
        patch.setattr(journal, "append", fail)
        log_steps(writer, [3])
        writer.rewind(1)
        log_steps(writer, range(100, 200))
    writer.flush()
    first, *kept = [step for step, _ in read(folder)["loss"]]
    assert (first, kept) == (1, list(range(200 - len(kept), 200)))
    assert [note.partition(",")[0] for note in notes] == [f"{100 - len(kept)} logged values were lost"]


def test_logging_goes_on_in_bounded_memory_while_a_write_hangs(writer, monkeypatch):
    has_begun, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(writing, "MOST_UNWRITTEN_BYTES", 100_000)
    monkeypatch.setattr(writing, "_MOST_QUEUED_VALUES", 500)
    monkeypatch.setattr(journal, "append", lambda *_: (has_begun.set(), may_end.wait()))
    (flushing := threading.Thread(target=log_steps, args=[writer, [0]], daemon=True)).start()
    has_begun.wait()
    tracemalloc.start()
    for step in range(20_000):
        writer.add(step, {"loss": step / 3})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    may_end.set()
    flushing.join()
    assert peak < 500_000


def test_a_failed_read_changes_nothing(folder, writer, monkeypatch):
    monkeypatch.setattr(journal, "_READ_PAUSES", [0])
    reader, progress = Metrics(folder.metrics, Series), Progress(folder.metrics)
    log_steps(writer, [1, 2])
    with monkeypatch.context() as patch:
        patch.setattr(journal, "refresh_size", fail)
        for follower in (reader, progress):
            with pytest.raises(OSError, match="Input/output"):
                follower.refresh()
    assert (progress.version, reader.offset) == (0, 0)
    progress.refresh()
    assert (progress.step, contents(reader)) == (2, logged([1, 2]))


def test_one_stale_handle_goes_unnoticed(folder, writer, monkeypatch):
    log_steps(writer, [1])
    failures = [OSError(errno.ESTALE, "Stale file handle")]

    def fail_once(_):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(journal, "refresh_size", fail_once)
    assert read(folder) == logged([1])


@pytest.mark.parametrize(
    ("owner", "name"), [(journal, "_read_once"), (os, "pread"), (os, "fsync"), (columns.ColumnsWriter, "add")]
)
def test_the_leader_goes_on_indexing_after_a_disk_fault(folder, writer, small_blocks, monkeypatch, owner, name):
    monkeypatch.setattr(journal, "_READ_PAUSES", [])
    log_steps(writer, range(20))
    Indexer(folder).catch_up()
    log_steps(writer, range(20, 60))
    indexer, before = Indexer(folder), columns.beside(folder.metrics).read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, fail)
        with pytest.raises(OSError, match="Input/output"):
            indexer.catch_up()
    indexer.catch_up()
    assert columns.beside(folder.metrics).read_bytes().startswith(before)
    blank_indexed_part(folder)
    assert read(folder) == contents(Outlines(folder)) == logged(range(60))


def blank_indexed_part(folder):
    """Leave only the journal's last block, so that a reader has to get the rest from the columns."""
    data = folder.metrics.read_bytes()
    folder.metrics.write_bytes(data[-journal.BLOCK_BYTES :].rjust(len(data), b"\n"))


@pytest.mark.parametrize("damage", ["deleted", "cut short", "zeros in the middle", "zeros at the end"])
def test_damaged_columns_and_outlines_lose_no_values(folder, writer, small_blocks, damage):
    log_steps(writer, range(40))
    Indexer(folder).catch_up()
    for path in (columns.beside(folder.metrics), saved_outlines(folder)):
        data = path.read_bytes()
        half = len(data) // 2
        path.unlink()
        if damage == "cut short":
            path.write_bytes(data[:half])
        elif damage == "zeros in the middle":
            path.write_bytes(data[:half] + bytes(40) + data[half + 40 :])
        elif damage == "zeros at the end":
            path.write_bytes(data[:-9] + bytes(9))
    assert read(folder) == contents(Outlines(folder)) == logged(range(40))
    log_steps(writer, range(40, 60))
    Indexer(folder).catch_up()
    assert read(folder) == contents(Outlines(folder)) == logged(range(60))


def test_looking_at_a_run_writes_nothing(small_blocks):
    path = released_copy()
    before = {file: file.stat().st_mtime_ns for file in [path, *path.rglob("*")]}
    run = ns.attach("net")
    assert all([len(run.metrics), run.latest(), run.charts(), run.step])
    assert {file: file.stat().st_mtime_ns for file in [path, *path.rglob("*")]} == before


def test_many_metrics_share_a_fixed_number_of_points_and_the_loss_keeps_its_detail(folder, writer, monkeypatch):
    monkeypatch.setattr(outlines, "_MOST_POINTS", 5000)
    kept = Outlines(folder)
    for names in ([f"norm {number}" for number in range(10)], ["loss", *map(str, range(90))]):
        for step in range(1000):
            writer.add(step, dict.fromkeys(names, float(step % 7)))
        writer.flush()
        kept.refresh()
    assert len(kept.series.pop("loss")) == 1000
    assert sum(map(len, kept.series.values())) <= 5000


def test_the_leader_refuses_an_old_line_that_it_could_not_hold(folder):
    lines.append(folder.metrics, {"series": {"x": [[step, 1 / 3] for step in range(200_000)]}})
    with pytest.raises(TooLarge, match="a line of more than 4 MB"):
        Indexer(folder).catch_up()
    assert len(read(folder)["x"]) == 200_000


def test_the_leader_refuses_more_old_names_than_it_could_hold(folder, small_blocks, monkeypatch):
    monkeypatch.setattr(indexing, "_MOST_OUTLINES", 10)
    lines.append(folder.metrics, *({"series": {f"loss {step}": [[step, 1]]}} for step in range(50)))
    with pytest.raises(TooLarge, match="more than 10 different metrics"):
        Indexer(folder).catch_up()


def test_the_longest_names_make_no_line_too_long_for_the_leader(folder, writer):
    for step in range(3):
        writer.add(step, {str(number).rjust(256, "\1"): 1.0 for number in range(3000)})
    writer.flush()
    Indexer(folder).catch_up()
    assert len(read(folder)) == 3000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict.fromkeys(map(str, range(10_000)), 1), "at most 10,000 different metrics, and '9999' would be one more"),
        ({"é" * 129: 1}, "at most 256 bytes long in UTF-8, and the one that begins 'éé.*' has 258"),
        ({"\udc80": 1}, "must be valid Unicode"),
        ({"step": 2**64}, "a step between"),
        ({"step": math.nan}, "a whole number as its step"),
        ({"other": 10**400}, "single numbers"),
    ],
)
def test_a_refused_call_of_job_log_changes_nothing(folder, writer, in_job, arguments, message):
    job.log(loss=1)
    with pytest.raises(ns.UsageError, match=message):
        job.log(loss=9, **arguments)
    job.log(loss=2)
    writer.flush()
    assert read(folder) == logged([1, 2])


def test_job_log_counts_on_from_a_given_step(folder, writer, in_job):
    job.log(step=np.int64(7), loss=7)
    job.log(loss=np.float32(8))
    writer.flush()
    assert read(folder) == logged([7, 8])


@pytest.mark.parametrize("total", [10, 1e1, np.int64(10), np.float64(10)])
def test_progress_is_read_back_whatever_number_the_total_is(folder, writer, total):
    writer.progress = ProgressReport(3, total_steps=total, unit="trial")
    writer.flush()
    (progress := Progress(folder.metrics)).refresh()
    assert progress.report == ProgressReport(3, total_steps=10, unit="trial")


def test_the_frame_has_a_row_for_each_step_of_any_metric():
    steps = {"loss": [1, 2, 4], "step": [2], "rewound": [], "late": [4, 9]}
    frame = to_frame({name: Series.from_logged(each, [0.5] * len(each)) for name, each in steps.items()})
    assert list(frame.fillna(0).to_dict("list").items()) == [
        ("step", [1, 2, 4, 9]),
        ("loss", [0.5, 0.5, 0.5, 0]),
        ("step (logged)", [0, 0.5, 0, 0]),
        ("rewound", [0, 0, 0, 0]),
        ("late", [0, 0, 0.5, 0.5]),
    ]


def test_the_frame_of_no_metrics_has_only_an_empty_step_column():
    assert to_frame({}).to_dict("list") == {"step": []}


def test_changing_a_frame_changes_no_later_one():
    released_copy()
    run = ns.attach("net")
    frame, original = run.metrics, run.metrics.copy()
    frame.iloc[:, :] = 0
    assert run.metrics.equals(original)


def test_neither_logging_nor_indexing_imports_numpy():
    modules = "notebook_slurm.job, notebook_slurm.runtime.leader.outline_keeper"
    code = f"import sys, {modules}; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
