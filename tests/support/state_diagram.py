"""Prints the diagram for docs/life-cycle.md, drawn from the table of transitions.

Run it as `python -m tests.support.state_diagram`.
"""

from collections import defaultdict

from notebook_slurm.lifecycle.states import LIVE, TRANSITIONS, Action, State


def _names_of(sources):
    """One arrow from the box around the live states stands for an arrow from each."""
    if sources >= LIVE:
        return ["live", *_names_of(sources - LIVE)]
    return [str(state) for state in State if state in sources]


def diagram(transitions=TRANSITIONS):
    labels = defaultdict(list)
    for sources, trigger, target in transitions:
        if target is not None:
            for source in _names_of(sources):
                labels[source, str(target)].append(f"{trigger}()" if isinstance(trigger, Action) else str(trigger))
    inside, outside = [], []
    for (source, target), each in labels.items():
        (inside if {source, target} <= LIVE else outside).append(f"{source} --> {target}: {'<br>'.join(each)}")
    lines = ["state live {", *(f"    {arrow}" for arrow in inside), "}", f"[*] --> {State.PENDING}", *outside]
    return "\n".join(["stateDiagram-v2", *(f"    {line}" for line in lines)])


if __name__ == "__main__":
    print(diagram())
