"""Carries the source of the cells' functions to the job, so that its tracebacks show their lines."""

import json
import linecache
import sys
import types
from pathlib import Path


def label(file_name: str) -> str:
    """Return what a traceback calls this file: for a cell, a name such as "Cell In[3]"."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    name = shell.compile.format_code_name(file_name) if shell else None
    return " ".join(name) if name else f"<{file_name.strip('<>')}>"


class Cells:
    """The source lines that a payload needs, by the label of their cell."""

    def __init__(self) -> None:
        self.sources: dict[str, list[str]] = {}

    def add(self, code: types.CodeType) -> str:
        """Keep this code's lines and return its label. The rest of its cell is left out, as it may set a token."""
        name, lines = label(code.co_filename), linecache.getlines(code.co_filename)
        kept = self.sources.setdefault(name, ["\n"] * len(lines))
        last = max((end or 0 for _, end, _, _ in code.co_positions()), default=0)
        if len(kept) == len(lines):
            kept[code.co_firstlineno - 1 : last] = lines[code.co_firstlineno - 1 : last]
        return name

    @property
    def text(self) -> str:
        return "".join(line for lines in self.sources.values() for line in lines)

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(self.sources))


def install(path: Path) -> None:
    """Make the lines in a file that `Cells` wrote known to tracebacks."""
    for name, lines in json.loads(path.read_bytes()).items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
