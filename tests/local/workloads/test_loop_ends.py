"""Which ends of `job.steps` loops are kept, and how a later attempt passes through loops that had ended."""

import os
import time
from pathlib import Path

import pytest
import torch

import notebook_slurm as ns
from notebook_slurm import job
from tests.support.cluster import until
from tests.training import resumes, said

pytestmark = pytest.mark.slow


def fail_once():
    if not os.path.exists("failed"):
        Path("failed").touch()
        raise RuntimeError("the first attempt ends here")


def failed_and_resumed(function, *args, meanwhile=lambda run: None, **options):
    run = ns.submit(function, *args, **options).wait()
    assert (run.state, os.path.exists("failed")) == ("failed", True)
    meanwhile(run)
    run.resume()
    run.result()
    return run


def count_by_epoch(epochs, fails_in=None, breaks=False):
    """Count three steps in each epoch, and keep the epoch whose count is nearest to 6 as the best."""
    count, best = torch.zeros(1), {"distance": 100}
    is_parallel = os.environ["WORLD_SIZE"] != "1"
    if is_parallel:
        torch.distributed.init_process_group("gloo")
    for epoch in range(epochs):
        for step in job.steps(100 if breaks else 3, count=count, best=best):
            if is_parallel:
                torch.distributed.barrier()
            if epoch == fails_in and os.environ["RANK"] == "0":
                fail_once()
            print("trained", epoch)
            count += 1
            if breaks and step == 2:
                break
        if abs(int(count) - 6) < best["distance"]:
            best["distance"] = abs(int(count) - 6)
            Path("best").write_text(str(int(count)))
    return int(count)


def damage(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize("breaks", [False, True])
def test_a_completed_run_with_a_loop_for_each_epoch_keeps_two_ends(breaks):
    run = ns.submit(count_by_epoch, 20, None, breaks)
    assert run.result() == 60
    assert len(run.checkpoints) == 2
    until(lambda: sorted(run.path.glob("checkpoints/*.pt")) == sorted(run.checkpoints))


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_code_between_epochs_sees_each_end_again(ranks):
    run = failed_and_resumed(count_by_epoch, 10, 6, ntasks=ranks)
    assert (run.result(), run.step, Path("best").read_text()) == (30, 30, "6")
    assert [run.logs(0).count(f"trained {epoch}\n") for epoch in range(4)] == [3] * 4
    assert (len(run.checkpoints), resumes(run)) == (2, ["resumed exactly at step 18"])


def test_files_that_were_written_between_epochs_are_the_same_after_a_resume():
    def train():
        count, seen = torch.zeros(1), []
        for epoch in range(6):
            for _ in job.steps(1, count=count):
                if epoch == 5:
                    fail_once()
                count += 1
            Path(f"epoch-{epoch}").write_text(str(int(count)))
            seen.append(int(count))
        return seen

    run = failed_and_resumed(train)
    assert run.result() == [int(Path(f"epoch-{epoch}").read_text()) for epoch in range(6)] == [1, 2, 3, 4, 5, 6]
    assert said(run, "the end of each job.steps loop is kept until the run completes")


def test_ends_that_no_code_looks_at_are_dropped_as_it_goes_and_the_resume_is_exact():
    def train(fails):
        weight = torch.nn.Parameter(torch.zeros(1))
        optimizer = torch.optim.SGD([weight], lr=1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for epoch in range(10):
            for _ in job.steps(2, weight=weight, optimizer=optimizer, schedule=schedule):
                if fails and epoch == 8:
                    fail_once()
                weight.grad = torch.ones(1)
                optimizer.step()
            schedule.step()
        return weight.item()

    kept = []
    run = failed_and_resumed(train, True, meanwhile=lambda run: kept.extend(run.checkpoints))
    assert (len(kept), run.result(), resumes(run)) == (2, train(False), ["resumed exactly at step 16"])


def test_a_loop_whose_end_was_purged_is_not_trained_again_and_not_called_exact():
    run = failed_and_resumed(count_by_epoch, 8, 6, meanwhile=lambda run: run.checkpoints[0].unlink())
    assert (run.result(), run.logs().count("trained 0\n")) == (24, 3)
    assert "perhaps not exactly: the code between earlier job.steps loops" in resumes(run)[0]


def test_work_that_returns_early_on_a_later_state_fails_rather_than_completes():
    def train():
        count = torch.zeros(1)
        for epoch in range(5):
            for _ in job.steps(1, count=count):
                if epoch == 4:
                    fail_once()
                count += 1
            if count != epoch + 1:
                return

    with pytest.raises(ns.RunFailed, match="returned before it came back"):
        failed_and_resumed(train, meanwhile=lambda run: run.checkpoints[0].unlink())


def test_stop_ends_work_that_repeats_a_loop_until_it_has_got_somewhere():
    def train():
        count = torch.zeros(1)
        while count < 10**6:
            for _ in job.steps(100, count=count):
                count += 1
                time.sleep(0.05)

    run = ns.submit(train)
    until(lambda: run.step > 0)
    run.stop()
    assert run.state == "stopped" and said(run, "more loops after Stop")


def test_a_resume_that_has_every_end_is_exact():
    run = failed_and_resumed(count_by_epoch, 4, 2)
    assert (run.result(), resumes(run)) == (12, ["resumed exactly at step 6"])


@pytest.mark.parametrize("damaged", [0, 1], ids=["the older", "the newer"])
def test_either_kept_end_is_enough(damaged):
    run = failed_and_resumed(count_by_epoch, 8, 6, meanwhile=lambda run: damage(run.checkpoints[damaged - 2]))
    assert run.result() == 24
    assert run.logs().count("trained 4\n") == 3


def test_a_checkpoint_that_the_user_asked_for_is_kept():
    def train():
        count = torch.zeros(1)
        for _ in job.steps(10**9, count=count):
            if not count:
                print("begun")
            count += 1
            if os.path.exists("go"):
                break
        for _epoch in range(5):
            for _ in job.steps(2, count=count):
                count += 1

    run = ns.submit(train)
    until(lambda: "begun" in run.logs())
    asked = run.checkpoint()
    Path("go").touch()
    run.result()
    assert (run.checkpoints[0], len(run.checkpoints), asked.exists()) == (asked, 3, True)


def search(uses_one_model):
    reached, model = [], torch.nn.Linear(1, 1)
    for rate in (1, 2, 3, 4, 5):
        model = model if uses_one_model else torch.nn.Linear(1, 1)
        model.weight.data.zero_()
        for _ in job.steps(2, model=model):
            if rate == 5:
                fail_once()
            model.weight.data += rate
        reached.append(int(model.weight))
    return reached


@pytest.mark.parametrize("uses_one_model", [False, True])
def test_each_configuration_of_a_search_keeps_its_end(uses_one_model):
    run = failed_and_resumed(search, uses_one_model)
    assert (run.result(), resumes(run)) == ([2, 4, 6, 8, 10], ["resumed exactly at step 8"])


@pytest.mark.parametrize("lose", [Path.unlink, damage])
def test_a_loop_with_no_state_left_runs_again_and_the_history_says_so(lose):
    run = failed_and_resumed(search, False, meanwhile=lambda run: lose(run.checkpoints[1]))
    assert run.result() == [2, 4, 6, 8, 10]
    assert "loop 2 of job.steps runs again" in resumes(run)[0]


@pytest.mark.parametrize("breaks", [False, True])
def test_an_end_that_cannot_be_saved_is_recorded_and_replaces_nothing(breaks):
    def train():
        from notebook_slurm.resume import verify

        def write_until_full(state, path, write=verify.write):
            if int(state["objects"]["count"]) > 9:
                raise OSError("No space left on device")
            write(state, path)

        verify.write = write_until_full
        return count_by_epoch(6, breaks=breaks)

    run = ns.submit(train)
    assert run.result() == 18
    assert [path.name.split("-")[1] for path in run.checkpoints] == ["6", "9"]
    assert said(run, "step 12 could not be saved: No space left")


def test_an_optimizer_that_grows_between_epochs_resumes():
    def train():
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD([model.weight], lr=0.1)
        for epoch in range(7):
            if epoch == 2:
                optimizer.add_param_group({"params": [model.bias]})
            for _ in job.steps(1, model=model, optimizer=optimizer):
                if epoch == 6:
                    fail_once()
        return len(optimizer.param_groups)

    assert failed_and_resumed(train).result() == 2


def test_training_and_validation_loops_in_turn_keep_two_ends_each():
    def train():
        model, scores = torch.nn.Linear(1, 1), []
        for _epoch in range(8):
            for _ in job.steps(2, model=model):
                model.weight.data += 1
            for _ in job.steps(1, model=model, scores=scores):
                scores.append(float(model.weight.data))

    run = ns.submit(train)
    run.result()
    assert len(run.checkpoints) == 4


def test_a_loop_that_is_closed_late_is_not_taken_for_the_end_of_the_next():
    def train():
        count = torch.zeros(1)
        first = job.steps(5, count=count)
        next(first)
        for step in job.steps(4, count=count):
            count += 1
            if step == 1:
                first.close()
        for _ in job.steps(1):
            fail_once()
        return int(count)

    assert failed_and_resumed(train).result() == 4


def test_what_was_logged_between_loops_is_not_overwritten_from_a_later_state():
    def train():
        count = torch.zeros(1)
        for epoch in range(6):
            for _ in job.steps(1, count=count):
                if epoch == 5:
                    fail_once()
                count += 1
            job.log(step=epoch + 1, count=count)

    run = failed_and_resumed(train, meanwhile=lambda run: run.checkpoints[0].unlink())
    assert list(run.metrics["count"]) == [1, 2, 3, 4, 5, 6]
