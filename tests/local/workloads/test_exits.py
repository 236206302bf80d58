"""What is kept, and what is said, when the work ends untidily."""

from pathlib import Path

import pytest

import notebook_slurm as ns
from tests.support.system import until

CRASHES_WHILE_SAVING = """
import signal, time
signal.signal(signal.SIGUSR1, lambda *_: open("missing/state", "w"))
print("begun")
time.sleep(600)
"""


def test_what_was_written_to_a_file_that_is_still_open_is_not_lost():
    ns.cell('file = open("table.csv", "w"); file.write("abc")', {}).result()
    assert Path("table.csv").read_text() == "abc"


def test_an_error_that_cannot_be_printed_is_still_named():
    class Mute(Exception):
        def __str__(self):
            raise ValueError

    def work():
        raise Mute

    with pytest.raises(ns.RunFailed, match="failed: Mute"):
        ns.submit(work).result()


@pytest.mark.parametrize(("control", "state"), [("stop", "failed"), ("pause", "paused")])
def test_a_script_that_crashes_while_saving_is_not_said_to_have_saved(control, state):
    Path("train.py").write_text(CRASHES_WHILE_SAVING)
    run = ns.script("train.py", save_signal="USR1")
    until(lambda: "begun" in run.logs())
    getattr(run, control)()
    assert run.state == state
    assert any("FileNotFoundError" in line for line in run.history)
