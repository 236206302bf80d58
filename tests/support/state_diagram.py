"""Prints the diagrams for docs/life-cycle.md, drawn from the table of transitions.

Run it as `python -m tests.support.state_diagram`.
"""

from collections import defaultdict

from notebook_slurm.lifecycle.states import LIVE, TRANSITIONS, Action, State


def _names_of(sources):
    """One arrow from `live` stands for an arrow from each live state."""
    if sources >= LIVE:
        return ["live", *_names_of(sources - LIVE)]
    return [str(state) for state in State if state in sources]


def _drawn(arrows):
    """Return a diagram in which the arrows between the same two states have become one."""
    labels = defaultdict(list)
    for source, target, label in arrows:
        labels[source, target].append(label)
    lines = [f"    {source} --> {target}: {'<br>'.join(each)}" for (source, target), each in labels.items()]
    return "\n".join(["```mermaid", "stateDiagram-v2", "    direction LR", *lines, "```"])


def diagrams(transitions=TRANSITIONS):
    """Return the diagram of a live run, and that of how it comes to rest. Drawn as one, their labels overlap."""
    while_live, to_rest = [], []
    for sources, trigger, target in transitions:
        if target is None:
            continue
        label = f"{trigger}()" if isinstance(trigger, Action) else str(trigger)
        for source in _names_of(sources):
            if {source, target} <= LIVE:
                while_live.append((source, str(target), label))
            else:
                to_rest.append(("live" if source in LIVE else source, "live" if target in LIVE else str(target), label))
    return _drawn(while_live), _drawn(to_rest)


if __name__ == "__main__":
    print(*diagrams(), sep="\n\n")
