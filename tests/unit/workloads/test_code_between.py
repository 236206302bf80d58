"""Which shapes of code let the end of a `job.steps` loop be dropped."""

import sys
import types
from pathlib import Path

import pytest

from notebook_slurm.workloads.steps import code_between

SOURCE = """
for epoch in {epochs}:
    for step in job.steps(len(data), model=model, schedule=schedule):
        {inside}
    {between}
"""


def answers(epochs="range(1, 4)", inside="pass", between="schedule.step()"):
    """Return, for each loop that the code begins, whether its end would be dropped."""
    found = []

    def steps(*_, **__):
        found.append(code_between.will_ignore_end(sys._getframe(1)))
        return [0]

    anything = types.SimpleNamespace(step=lambda *_: None, train=lambda: None, save=lambda *_: None)
    (path := Path("work.py").absolute()).write_text(SOURCE.format(epochs=epochs, inside=inside, between=between))
    names = dict.fromkeys(("model", "schedule", "other"), anything) | {"data": [], "validate": lambda: None, "loss": 0}
    exec(compile(path.read_text(), path, "exec"), names | {"job": types.SimpleNamespace(steps=steps)})
    return found


@pytest.mark.parametrize("between", ["", "schedule.step()", "model.train()", "print(f'epoch {epoch + 1}')"])
def test_every_end_but_the_last_is_ignored_where_nothing_can_look_at_it(between):
    assert answers(between=between) == [True, True, False]


@pytest.mark.parametrize(
    "between",
    [
        "validate()",
        "model.save(epoch)",
        "other.step()",
        "schedule.step(loss)",
        "print(model)",
        "x = 1",
        "if loss: break",
    ],
)
def test_any_other_code_between_the_loops_keeps_every_end(between):
    assert answers(between=between) == [False] * 3


def test_an_outer_loop_whose_last_turn_cannot_be_told_keeps_every_end():
    assert answers(epochs="iter([1, 2, 3])") == [False] * 3
