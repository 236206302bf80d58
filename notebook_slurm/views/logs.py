"""Logs as text: whole, or as a tail that stays small however much is printed."""

import html
import re
from collections import deque
from collections.abc import Iterable

from notebook_slurm.errors import UsageError
from notebook_slurm.store.history import History
from notebook_slurm.store.lines import Follower

_TAIL_BYTES = 1 << 15
_TAIL_LINES = 200
_LINE_CHARACTERS = 1000
_RANKS_IN_TAIL = 8
# Every escape sequence but those for colour, and the control characters that are not white space.
_CONTROLS = re.compile(r"\x1b\[[\d;?]*[A-Za-ln-z]|\x1b\][^\x07\x1b]*(\x07|\x1b\\)?|\x1b(?!\[)|[\x00-\x08\x0b-\x1a\x7f]")


def ranks(history: History) -> range:
    return range(max(submission.tasks for submission in history.submissions.values()))


def require_rank(history: History, rank: int) -> None:
    if rank not in ranks(history):
        raise UsageError(f"{history.folder.id} has no rank {rank!r}: its ranks are 0 to {ranks(history)[-1]}.")


def whole(history: History, rank: int | None) -> str:
    def read(rank: int) -> str:
        return Follower(history.folder.log(rank)).read().decode(errors="replace")

    if rank is not None:
        require_rank(history, rank)
    if rank is not None or len(ranks(history)) == 1:
        return read(rank or 0)
    return "\n".join(f"--- rank {each} ---\n{read(each)}" for each in ranks(history))


def _last_drawing(line: bytes) -> bytes:
    """A progress bar redraws its line after a carriage return."""
    return line.rstrip(b"\r").rpartition(b"\r")[2]


def _shown(line: bytes, rank: int) -> str:
    text = _last_drawing(line)[: _LINE_CHARACTERS * 4].decode(errors="replace")
    return f"[rank {rank}] " * bool(rank) + _CONTROLS.sub("", text)[:_LINE_CHARACTERS]


class Tail:
    """The latest lines of the first few ranks, in the order in which they were seen."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._files: dict[int, Follower] = {}
        self._finished: deque[str] = deque(maxlen=_TAIL_LINES)
        self._unfinished: dict[int, bytes] = {}

    def refresh(self) -> bool:
        changed = False
        for rank in reversed(ranks(self._history)[:_RANKS_IN_TAIL]):
            file = self._files.get(rank) or self._files.setdefault(rank, Follower(self._history.folder.log(rank)))
            if not (data := file.read(at_most=_TAIL_BYTES)):
                continue
            changed = True
            if len(data) == _TAIL_BYTES:  # some was passed over, so it starts within a line
                self._unfinished[rank], data = b"", data.partition(b"\n")[2] or data
            *finished, rest = (self._unfinished.get(rank, b"") + data).split(b"\n")
            self._finished.extend(_shown(line, rank) for line in finished[-_TAIL_LINES:])
            self._unfinished[rank] = rest[-_TAIL_BYTES:]
        return changed

    @property
    def lines(self) -> list[str]:
        return [*self._finished, *(_shown(rest, rank) for rank, rest in self._unfinished.items() if rest)]


def to_html(lines: Iterable[str]) -> str:
    """Colours become styles; everything else stays text."""
    from rich.console import Console
    from rich.text import Text

    def convert(line: str) -> str:
        if "\x1b" not in line:
            return html.escape(line)
        return "".join(
            f'<span style="{style.get_html_style()}">{html.escape(text)}</span>' if style else html.escape(text)
            for text, style, _ in Text.from_ansi(line).render(console)
        )

    console = Console(force_jupyter=False)
    return "\n".join(map(convert, lines))
