"""The source of shipped functions, so that the job's tracebacks show their lines."""

import json
import linecache
import sys
import types
from pathlib import Path


def label(file_name: str) -> str:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    name = shell.compile.format_code_name(file_name) if shell else None
    return " ".join(name) if name else f"<{file_name.strip('<>')}>"


class Cells:
    def __init__(self) -> None:
        self.sources: dict[str, list[str]] = {}

    def add(self, code: types.CodeType) -> str:
        """Keep the lines of this code alone, since the rest of its cell may set a token. Returns its label."""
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
    for name, lines in json.loads(path.read_bytes()).items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
