"""Generated option values, and the parser behind the magics."""

from types import SimpleNamespace

from hypothesis import settings
from hypothesis import strategies as st

from notebook_slurm.ui.magics import parse_line as words

seeded = settings(derandomize=True, database=None, deadline=None)
TRICKY = st.lists(st.sampled_from([*" \t\n\r'\"\\$`;&|#%(){}*~-=,:a1²", "$(x)", "\n#SBATCH -H", "gpu:"])).map("".join)


def from_magic(text, **names):
    return words.Line(SimpleNamespace(user_ns=names), text, None, "").parse()
