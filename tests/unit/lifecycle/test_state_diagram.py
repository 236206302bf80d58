"""The diagram in the docs is the one that the table of transitions gives."""

from pathlib import Path

from notebook_slurm.lifecycle.states import LIVE, Action, Happening, State, Transition
from tests.support.state_diagram import diagram


def test_the_docs_hold_the_current_diagram():
    page = (Path(__file__).parents[3] / "docs" / "life-cycle.md").read_text()
    assert f"```mermaid\n{diagram()}\n```" in page, "paste in the output of `python -m tests.support.state_diagram`"


def test_rows_between_the_same_states_share_an_arrow():
    rows = [Transition(LIVE, trigger, State.CANCELLED) for trigger in (Happening.SCANCEL, Action.CANCEL)]
    arrows = [line.strip() for line in diagram(rows).splitlines() if "cancelled" in line]
    assert arrows == ["live --> cancelled: scancel<br>cancel()"]
