"""The diagrams in the docs are those that the table of transitions gives."""

from pathlib import Path

from notebook_slurm.lifecycle.states import LIVE, Action, Happening, State, Transition
from tests.support.state_diagram import diagrams


def test_the_docs_hold_the_current_diagrams():
    page = (Path(__file__).parents[3] / "docs" / "life-cycle.md").read_text()
    for diagram in diagrams():
        assert diagram in page, "paste in the output of `python -m tests.support.state_diagram`"


def test_rows_between_the_same_states_share_an_arrow():
    rows = [Transition(LIVE, trigger, State.CANCELLED) for trigger in (Happening.SCANCEL, Action.CANCEL)]
    _, to_rest = diagrams(rows)
    arrows = [line.strip() for line in to_rest.splitlines() if "cancelled" in line]
    assert arrows == ["live --> cancelled: scancel<br>cancel()"]
