"""A fault of the storage that passes costs no work and needs no person, whenever it comes."""

import os
import shutil
import signal
import threading
import time
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path

import lightning as L
import pytest

import notebook_slurm as ns
from notebook_slurm import job
from notebook_slurm.backends import processes
from notebook_slurm.lifecycle.states import State
from notebook_slurm.store.history import StoredHistory
from tests.conftest import require
from tests.support import storage
from tests.support.fits import assert_exact
from tests.support.system import until
from tests.training import Interrupt, Net, loaders, plain_fit, said, submit_fit

# A job that copes shows no sign of having met the fault, so the fault lasts for longer than any of its polls.
FAULT_SECONDS = 1.5


def as_root_of_runs(kind, tmp_path, monkeypatch):
    require(storage.obstacle())
    with closing(kind(tmp_path)) as mounted:
        monkeypatch.setenv("NOTEBOOK_SLURM_ROOT", str(mounted.path / "runs"))
        yield mounted
        for run in ns.runs():
            run.cancel()


@pytest.fixture
def server(as_root, workspace, tmp_path, monkeypatch):
    yield from as_root_of_runs(storage.FileServer, tmp_path, monkeypatch)


@pytest.fixture
def disk(as_root, workspace, tmp_path, monkeypatch):
    yield from as_root_of_runs(storage.SmallDisk, tmp_path, monkeypatch)


def gate():
    """Return a function at which the work waits for the test. Its files are not on the storage that fails."""

    def wait_at(name):
        Path(f"at-{name}").write_text(str(os.getppid()))
        while not os.path.exists(f"pass-{name}"):
            time.sleep(0.02)

    return wait_at


def reach(name):
    until(Path(f"at-{name}").exists)


def let_pass(name):
    Path(f"pass-{name}").touch()


def awaited(run):
    """Wait for the result from now on, as a kernel does, and return it as a future."""
    result = Future()

    def wait():
        try:
            result.set_result(run.result(timeout=200))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=wait, daemon=True).start()
    return result


def pass_during(fault, name):
    reach(name)
    with fault:
        let_pass(name)
        time.sleep(FAULT_SECONDS)


def returning(value):
    wait_at = gate()

    def work():
        wait_at("work")
        print("the last words")
        return value

    return work


def counting():
    """Its loop goes on until the test lets it end. Each step that is done, or done again, adds a line to a file."""
    wait_at = gate()

    def count():
        seen = []
        steps = job.steps(10**6, seen=seen)
        wait_at("loop")
        for step in steps:
            seen.append(step)
            job.log(count=step)
            print("step", step)
            with open("done", "a") as done:
                print(step, file=done)
            time.sleep(0.02)
            if os.path.exists("pass-end"):
                break
        return seen

    return count


def steps_done():
    return [int(line) for line in Path("done").read_text().split()] if Path("done").exists() else []


def train_on(steps=10):
    enough = len(steps_done()) + steps
    until(lambda: len(steps_done()) >= enough, timeout=60)


def training(**options):
    let_pass("loop")
    run = ns.submit(counting(), **options)
    train_on()
    return run, awaited(run)


def assert_each_step_was_done_once(result):
    let_pass("end")
    seen = result.result()
    assert seen == steps_done() == list(range(len(seen)))


def test_a_run_that_waits_for_another_goes_on_waiting(server):
    first = ns.submit(returning(1))
    result = awaited(second := ns.submit(len, "abc", after=first))
    until((second.path / "logs/rank-0.log").exists)
    pass_during(server.down(), "work")
    assert result.result() == 3


def test_a_job_that_starts_waits_for_its_folder(server):
    Path("slow.sh").write_text('touch at-start; until [ -e pass-start ]; do sleep 0.02; done; exec "$@"')
    result = awaited(ns.submit(len, "abc", wrapper="bash slow.sh", ntasks_per_node=2))
    pass_during(server.down(), "start")
    assert result.result() == 3


def test_an_import_waits_and_finds_the_code_as_it_was_submitted(server, monkeypatch):
    monkeypatch.syspath_prepend(os.getcwd())
    Path("imported_late.py").write_text("VALUE = 'as submitted'")
    wait_at = gate()

    def work():
        wait_at("import")
        import imported_late

        return imported_late.VALUE

    result = awaited(ns.submit(work))
    Path("imported_late.py").write_text("VALUE = 'as edited later'")
    pass_during(server.down(), "import")
    assert result.result() == "as submitted"


def test_loading_a_checkpoint_waits(server):
    let_pass("loop")
    run = ns.submit(counting())
    train_on()
    run.pause()
    Path("pass-loop").unlink()
    Path("at-loop").unlink()
    run.resume()
    result = awaited(run)
    pass_during(server.down(), "loop")
    assert_each_step_was_done_once(result)


def test_a_fit_waits_to_load_its_checkpoint_and_to_save_its_result(server):
    wait_at = gate()

    class Waits(L.Callback):
        def setup(self, *_, **__):
            if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
                wait_at("loading")

        def on_train_end(self, *_):
            wait_at("result")

    def brief():
        return Net(), loaders(), {"max_epochs": 1}

    result = awaited(run := submit_fit(brief, Interrupt(("train", 0, 2)), Waits()))
    pass_during(server.down(), "loading")
    until(lambda: result.done() or Path("at-result").exists())
    assert not result.done(), result.exception()
    pass_during(server.down(), "result")
    result.result()
    assert_exact(run, plain_fit(brief), 1)


def test_training_goes_on_and_keeps_its_metrics_and_its_log(server):
    run, result = training(checkpoint_every="1s")
    with server.down():
        train_on(100)
    assert_each_step_was_done_once(result)
    assert run.attempt == 1
    assert list(run.metrics["count"]) == steps_done()
    assert [int(line.split()[1]) for line in run.logs().splitlines() if line.startswith("step")] == steps_done()


def test_loops_that_end_do_not_end_the_run(server):
    wait_at = gate()

    def work():
        seen = []
        for epoch in range(4):
            for _ in job.steps(2, seen=seen):
                seen.append(epoch)
                if epoch == 2:
                    break
            if epoch == 0:
                wait_at("second-epoch")
        return seen

    result = awaited(ns.submit(work))
    pass_during(server.down(), "second-epoch")
    assert result.result() == [0, 0, 1, 1, 2, 3, 3]


def test_the_save_for_the_time_limit_is_tried_again(server):
    run, result = training()
    with server.down():
        os.kill(int(Path("at-loop").read_text()), signal.SIGUSR2)
        train_on(50)
    until(lambda: said(run, "resumed exactly"))
    assert_each_step_was_done_once(result)
    assert said(run, "time limit: the save failed")


def test_the_result_and_the_last_output_wait(server):
    result = awaited(run := ns.submit(returning(42)))
    pass_during(server.down(), "work")
    assert result.result() == 42
    assert "the last words" in run.logs()


def test_a_failure_keeps_its_traceback(server):
    wait_at = gate()
    result = awaited(ns.submit(lambda: wait_at("work") or 1 / 0))
    pass_during(server.down(), "work")
    with pytest.raises(ns.RunFailed, match=r"(?s)failed: ZeroDivisionError.*Traceback"):
        result.result()


def test_what_is_displayed_is_kept(server):
    wait_at = gate()

    def work():
        wait_at("work")
        display({"text/html": "<b>kept</b>"}, raw=True)  # noqa: F821

    result = awaited(run := ns.submit(work))
    pass_during(server.down(), "work")
    result.result()
    assert ["<b>kept</b>" in file.read_text() for file in (run.path / "displays").iterdir()] == [True]


def test_a_session_finishes_its_run_and_starts_the_next(server):
    with ns.session() as session:
        runs = [ns.submit(returning(1)), ns.submit(len, "abc")]
        results = [awaited(run) for run in runs]
        pass_during(server.down(), "work")
        assert [result.result() for result in results] == [1, 3]
        assert {run.job_id for run in runs} == {session.job_id}


def cancel_and_await_the_job(run):
    job_id = run.job_id
    run.cancel()
    until(lambda: not processes.is_alive(job_id, run.tracker.folder), timeout=60)


def test_cancel_ends_the_job_while_its_folder_cannot_be_read(server):
    run = ns.submit(returning(1))
    reach("work")
    with server.down():
        cancel_and_await_the_job(run)
        assert run.state == "cancelled"
    as_others_see_it = until(lambda: StoredHistory(run.tracker.folder).declared_end, timeout=60)
    assert as_others_see_it.state is State.CANCELLED


def test_cancel_ends_the_job_on_a_full_disk(disk):
    run = ns.submit(returning(1))
    reach("work")
    with disk.full():
        cancel_and_await_the_job(run)
        assert run.state == "cancelled"


def test_a_kernel_that_waits_is_told_of_the_full_disk(disk):
    run = ns.submit(returning(1))
    reach("work")
    with disk.full(), pytest.raises(TimeoutError, match="the disk that holds its folder is full"):
        run.wait(timeout=0)


def test_a_result_waits_for_room(disk):
    result = awaited(run := ns.submit(returning(42)))
    pass_during(disk.full(), "work")
    assert result.result() == 42
    assert said(run, "No space left")


def test_a_purged_folder_of_checkpoints_is_made_again():
    run, result = training()
    shutil.rmtree(run.path / "checkpoints")
    assert run.checkpoint().exists()
    assert_each_step_was_done_once(result)
