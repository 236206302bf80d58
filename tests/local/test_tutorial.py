"""The tutorial's own code, run as a reader would run it."""

import re
import shlex
from pathlib import Path

from tests.support.system import sh

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"
RESTART = "Restart the kernel"
BLOCK_OR_RESTART = re.compile(rf"^```(?P<language>\w+)\n(?P<code>.*?)^```$|{RESTART}", re.MULTILINE | re.DOTALL)


def follow_tutorial(kernel):
    """Run each cell and each command in order, and return all that they printed."""
    printed = []
    for found in BLOCK_OR_RESTART.finditer(TUTORIAL.read_text()):
        if found[0] == RESTART:
            kernel.kill_and_restart()
        elif found["language"] == "python":
            printed.append(kernel.run(found["code"]).printed)
        else:
            # test_installing.py tries the installation, in an environment of its own.
            commands = [line for line in found["code"].splitlines() if not line.startswith("pip install")]
            printed.extend(sh(*shlex.split(command)) for command in commands)
    return "\n".join(printed)


def test_the_tutorial_gives_what_it_promises(kernel):
    printed = follow_tutorial(kernel)

    assert int(re.search(r"The accuracy is (\d+)%", printed)[1]) > 90
    assert "resumed exactly at step" in printed
    assert "The weights are the same: True" in printed
    assert re.search(r"^spirals-\w{4}: completed", printed, re.MULTILINE)
    assert kernel.value("run.attempt, type(model).__name__, 'Spirals' in globals()") == (2, "Spirals", False)
