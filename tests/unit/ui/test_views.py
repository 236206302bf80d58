"""What a run looks like, with no job and no browser."""

import errno
import math
import os
import re
import time
import tracemalloc

import numpy as np
import pytest

import notebook_slurm as ns
from notebook_slurm.lifecycle.events import DeclaredEnd
from notebook_slurm.lifecycle.states import State
from notebook_slurm.store import displays
from notebook_slurm.store.files import lines
from notebook_slurm.store.folder import RunFolder
from notebook_slurm.store.history import StoredHistory
from notebook_slurm.store.metrics import Progress, Series
from notebook_slurm.store.metrics.indexing import Indexer
from notebook_slurm.store.metrics.outlines import Outlines, saved_outlines
from notebook_slurm.store.metrics.thinning import Outline
from notebook_slurm.ui.views import charts, curves, logs
from notebook_slurm.ui.views.pending_reasons import in_plain_words
from notebook_slurm.ui.widgets import plots
from tests.support.cluster import until
from tests.support.folders import released_copy


@pytest.fixture
def folder():
    return RunFolder(released_copy())


def log_rows(folder, steps, value=float):
    rows = ({"time": step, "progress": {"step": step}, "series": {"x": [[step, value(step)]]}} for step in steps)
    lines.append(folder.metrics, *rows)


def outline_of(values):
    """Thin the values a thousand at a time, as a run's outline is."""
    outline = Outline()
    for start in range(0, len(values), 1000):
        part = values[start : start + 1000]
        outline.merge(Series.from_logged(range(start, start + len(part)), part))
        outline = outline.thinned()
    return outline


def test_thinning_keeps_spikes_gaps_and_the_mean():
    values = np.random.default_rng(0).exponential(size=100_003)
    values[[777, 50_000, 50_001, 90_001]] = 99, np.nan, 77, -9
    steps, kept, means, counts = np.array(outline_of(values).columns)
    assert len(steps) < 1600
    assert {0, 777, 50_000, 50_001, 90_001, 100_002} <= set(steps)
    np.testing.assert_array_equal(kept, values[steps.astype(int)])
    # The extremes of this noise average about 3.5.
    assert np.nanmedian(charts.smoothed(means, counts, 0.9)) == pytest.approx(1, abs=0.05)


def test_outlines_take_flat_memory_and_spare_the_next_reader_the_file(folder):
    outlines, held = Outlines(folder), []
    tracemalloc.start()
    for start in (25, 15_025, 30_025):
        log_rows(folder, range(start, start + 15_000), lambda step: 1e6 if step == 100 else 1)
        outlines.refresh()
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[2] - held[0] < 200_000
    Indexer(folder).catch_up()
    lines.append(folder.metrics, {"rewind": 40_000})
    later = Outlines(folder)
    assert later.load()
    assert folder.metrics.stat().st_size - later.offset <= 1 << 20
    later.refresh()
    points = later.series["x"]
    assert 39_500 < points[-1][0] <= 40_000
    assert max(points, key=lambda point: point[1])[:2] == (100, 1e6)
    lines.append(folder.metrics, {"series": {"x": [[50_000, None]]}})
    saved_outlines(folder).write_text('{"offset": 5')
    folder.outlines.write_text('{"offset": 5')
    assert ns.attach("net").latest()["x"] == 1


def test_progress_is_read_from_the_end(folder):
    log_rows(folder, range(25, 5000))
    progress = Progress(folder.metrics)
    progress.refresh()
    assert (progress.step, progress.steps_per_second(since=0)) == (4999, 1)
    lines.append(folder.metrics, {"time": 1, "progress": {"step": 5000}, "series": {"wide": [[1, 1]] * 9000}})
    progress.refresh()
    assert progress.step == 5000
    lines.append(folder.metrics, {"rewind": 40})
    progress.refresh()
    assert (progress.step, progress.steps_per_second(since=0)) == (40, None)


@pytest.mark.parametrize("look", [charts.Look(), charts.Look(0.9, log_scale=True)])
@pytest.mark.parametrize(
    "values", [[1], [0, 0], [-1, -2], [math.nan] * 40, [1e308, -1e308, 1e-320], [1, math.inf, 3] * 20, [5, 5 + 1e-15]]
)
def test_any_values_are_drawn(values, look):
    chart = curves.Chart("<b>$^$", [curves.Line("<i>损失", outline_of(values), "#123456")])
    html = charts.to_html([chart], look)
    assert "scale(0.08 -0.08)" in html  # the ticks' labels
    assert "&lt;b&gt;$^$" in html
    assert "&lt;i&gt;损失" in html
    assert ("#e53935" in re.search(r"<svg.*</svg>", html, re.S)[0]) == (not all(map(math.isfinite, values)))


def test_training_and_validation_share_a_chart_with_marks(folder):
    loss, *_ = ns.attach("net").charts()
    assert [line.label for line in loss.lines] == ["train_loss_step", "train_loss_epoch", "val_loss"]
    assert (loss.checkpoints, loss.requeues) == ([4], [4])


def test_a_finished_runs_charts_are_drawn_once_the_disk_answers_again(folder, monkeypatch):
    monkeypatch.setattr(plots, "_RETRY_SECONDS", 0)
    failures = [OSError(errno.EIO, "Input/output error")]

    def read_charts():
        if failures:
            raise failures.pop()
        return ns.attach("net").charts()

    shown = plots.Plots(read_charts, wake=lambda *_: None)
    until(lambda: not shown.draw("the only version", is_live=False))
    assert "<svg" in shown.widget.children[-1].value


def write_log(folder, data):
    with folder.log(0).open("ab") as log:
        log.write(data)


def test_a_tail_is_bounded_and_its_html_is_text(folder):
    tail = logs.Tail(StoredHistory(folder))
    write_log(
        folder, b"filler\n" * 100_000 + b"1%\r2%\r\n\x1b[2K\x1b[31m<b>\x1b[0m\x1b]8;;javascript:x\x07\xff\n5%\r6%"
    )
    assert tail.refresh()
    assert len(tail.lines) == 200
    assert tail.lines[-3:] == ["2%", "\x1b[31m<b>\x1b[0m\ufffd", "6%"]
    assert logs.to_html(tail.lines[-2:-1]).endswith('">&lt;b&gt;</span>\ufffd')


def test_nested_progress_bars_collapse(folder):
    from tqdm import tqdm

    tail = logs.Tail(StoredHistory(folder))
    with folder.log(0).open("w") as log:
        print("before\n", file=log)
        for _ in tqdm(range(3), "outer", file=log, mininterval=0):
            for _ in tqdm(range(4), "inner", file=log, mininterval=0, leave=False):
                tail.refresh()
        print("after", file=log)
    tail.refresh()
    assert [line[:11] for line in tail.lines] == ["before", "", "outer: 100%", "after"]


def test_a_search_covers_the_whole_log(folder):
    folder.log(0).write_bytes(b"an \x1b[31mEarly\x1b[0m bird\n" + b"filler\n" * 400_000 + b"early bird 1%\rgone\nlast")
    history = StoredHistory(folder)
    assert logs.search(history, "EARLY bird", None) == (2, ["1: an \x1b[31mEarly\x1b[0m bird", "400002: early bird 1%"])
    count, found = logs.search(history, "filler", 0)
    assert (count, len(found), found[-1]) == (400_000, 200, "400001: filler")
    assert logs.search(history, "last", 0) == (1, ["400003: last"])
    write_log(folder, f"\n{'x' * 5000}ÉCHEC".encode())
    assert logs.search(history, "échec", 0) == (1, [f"400004: …{'x' * 100}ÉCHEC"])


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        ("Priority", "behind jobs of higher priority"),
        ("ReqNodeNotAvail, Reserved for maintenance", "a shorter --time may help"),
        ("QOSMaxGRESPerUser", "its QOS's limit on GPUs is reached"),
        ("AssocGrpCPUMinutesLimit", "your account's limit on hours is reached"),
        ("QOSMaxWallDurationPerJobLimit", "more time than its QOS's limit, so it will not start"),
        ("SomethingNew", "waiting (SomethingNew)"),
    ],
)
def test_slurms_reasons_are_put_plainly(reason, words):
    assert words in in_plain_words(reason)


def test_a_run_is_quiet_once_nothing_has_been_written_for_a_minute(folder):
    events = folder.events.read_text().rpartition('{"type":"ended"')[0]
    folder.events.write_text(re.sub(r'"time":[\d.]+', '"time":1', events))
    folder.requests.write_text(folder.requests.read_text().replace('"host":"', '"host":"elsewhere-'))
    log_rows(folder, [25])
    run = ns.attach("net")
    os.utime(folder.log(0), (time.time() - 50,) * 2)
    assert (run.state, run.summary().quiet_seconds) == ("running", None)
    os.utime(folder.log(0), (time.time() - 300,) * 2)
    assert run.summary().quiet_seconds == pytest.approx(300, abs=20)
    run.tracker.history.apply(DeclaredEnd(1, State.FAILED, "", by_user=True))


def test_someone_elses_html_is_not_shown(folder, monkeypatch):
    displays.add(folder, {"data": {"text/html": "<script>", "text/plain": "a table"}, "metadata": {}})
    shown = displays.Displays(folder)
    assert "text/html" in shown.read(shown.names()[0])["data"]
    monkeypatch.setattr(os, "getuid", lambda: 12345)
    assert shown.read(shown.names()[0])["data"] == {"text/plain": "a table"}
