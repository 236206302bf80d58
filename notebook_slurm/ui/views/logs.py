"""Reads a run's logs as text: whole, searched, or as a tail that stays small however much is printed."""

import functools
import html
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING

from notebook_slurm.errors import UsageError
from notebook_slurm.store.files.lines import Follower
from notebook_slurm.store.history import StoredHistory

if TYPE_CHECKING:
    from rich.console import Console
    from rich.style import Style
    from rich.terminal_theme import TerminalTheme

_SEARCH_BYTES = 1 << 20
_TAIL_BYTES = 1 << 15
_TAIL_LINES = 200
_LINE_CHARACTERS = 1000
_RANKS_IN_TAIL = 8
_CURSOR_LINES = 30
_MOVES = re.compile(rb"(\n|\r|\x1b\[\d{0,3}A)")
_COLOUR = re.compile(rb"\x1b\[[\d;]*m")
# Every escape sequence but those for colour, and the control characters that are not white space.
_CONTROLS = re.compile(r"\x1b\[[\d;?]*[A-Za-ln-z]|\x1b\][^\x07\x1b]*(\x07|\x1b\\)?|\x1b(?!\[)|[\x00-\x08\x0b-\x1a\x7f]")


def ranks(history: StoredHistory) -> range:
    """Return every rank that any of the run's submissions has had."""
    return range(max(submission.tasks for submission in history.submissions.values()))


def require_rank(history: StoredHistory, rank: int) -> None:
    if rank not in ranks(history):
        raise UsageError(f"{history.folder.id} has no rank {rank!r}: its ranks are 0 to {ranks(history)[-1]}.")


def read_all(history: StoredHistory, rank: int | None) -> str:
    """Return one rank's log, or with None every rank's under a heading."""

    def read(rank: int) -> str:
        return Follower(history.folder.log(rank)).read().decode(errors="replace")

    if rank is not None:
        require_rank(history, rank)
    if rank is not None or len(ranks(history)) == 1:
        return read(rank or 0)
    return "\n".join(f"--- rank {each} ---\n{read(each)}" for each in ranks(history))


def _as_text(content: bytes, rank: int) -> str:
    text = content[: _LINE_CHARACTERS * 4].decode(errors="replace")
    text = _CONTROLS.sub("", text)[:_LINE_CHARACTERS]
    return f"[rank {rank}] {text}" if rank else text


@dataclass
class _Line:
    rank: int
    content: bytes = b""
    was_redrawn: bool = False


class _Terminal:
    """Writes one rank's output onto the screen as a terminal would.

    A progress bar redraws its line after a carriage return, and nested bars move the cursor up to their own lines.
    """

    def __init__(self, rank: int, screen: deque[_Line]) -> None:
        self._rank, self._screen = rank, screen
        self._lines: deque[_Line] = deque(maxlen=_CURSOR_LINES)
        self._above_last = -1  # -1 is a line that nothing has been written to yet
        self._overwrites = False

    def _line(self) -> _Line:
        if self._above_last < 0:
            self._lines.append(line := _Line(self._rank))
            self._screen.append(line)
            self._above_last = 0
        return self._lines[-1 - self._above_last]

    def write(self, data: bytes) -> None:
        for piece in filter(None, _MOVES.split(data)):
            if piece == b"\n":
                self._line()
                self._above_last -= 1
                self._overwrites = True
            elif piece == b"\r":
                self._overwrites = True
            elif piece.startswith(b"\x1b") and _MOVES.fullmatch(piece):  # cursor up
                self._above_last = min(self._above_last + int(piece[2:-1] or 1), len(self._lines) - 1)
            else:
                line = self._line()
                line.was_redrawn |= self._overwrites and bool(line.content)
                line.content = (piece if self._overwrites else line.content + piece)[: _LINE_CHARACTERS * 4]
                self._overwrites = False


class Tail:
    """The latest lines of one rank, or of the first few in the order in which they were seen."""

    def __init__(self, history: StoredHistory, rank: int | None = None) -> None:
        self._history, self._rank = history, rank
        self._screen: deque[_Line] = deque(maxlen=_TAIL_LINES)
        self._ranks: dict[int, tuple[Follower, _Terminal]] = {}

    def refresh(self) -> bool:
        """Read what is new in the logs, and return whether there was anything."""
        changed = False
        for rank in reversed(ranks(self._history)[:_RANKS_IN_TAIL] if self._rank is None else [self._rank]):
            if rank not in self._ranks:
                terminal = _Terminal(rank if self._rank is None else 0, self._screen)
                self._ranks[rank] = Follower(self._history.folder.log(rank)), terminal
            file, terminal = self._ranks[rank]
            if data := file.read(at_most=_TAIL_BYTES):
                changed = True
                if file.has_skipped and (start := _MOVES.search(data)):  # it starts within a line
                    data = b"\r" + data[start.end() :]
                terminal.write(data)
        return changed

    @property
    def lines(self) -> list[str]:
        """Return the lines to show, without the blank one that a progress bar leaves when it clears itself."""
        kept = (line for line in self._screen if line.content.strip() or not line.was_redrawn)
        return [_as_text(line.content, line.rank) for line in kept]


def _chunks(history: StoredHistory, rank: int) -> Iterator[bytes]:
    """Yield the whole log in chunks that end where a line does."""
    file, rest = Follower(history.folder.log(rank)), b""
    while data := file.read(portion=_SEARCH_BYTES):
        data = rest + data
        end = data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1 or len(data)
        yield data[:end]
        rest = data[end:]
    yield rest


def search(
    history: StoredHistory, words: str, rank: int | None, is_wanted: Callable[[], bool] = lambda: True
) -> tuple[int, list[str]]:
    """Return how often the words occur in the whole log, ignoring case, and the last matching lines, numbered.

    The search ends early once `is_wanted` returns False.
    """

    def folded(data: bytes) -> bytes:
        plain = _COLOUR.sub(b"", data) if b"\x1b" in data else data
        return plain.lower() if words.isascii() else plain.decode(errors="replace").lower().encode()

    def around_match(line: bytes) -> bytes:
        content = next((each for each in reversed(line.split(b"\r")) if needle in folded(each)), b"")
        place = folded(content).find(needle)
        return "…".encode() + _COLOUR.sub(b"", content)[place - 100 :] if place > _LINE_CHARACTERS // 2 else content

    needle, count = words.lower().encode(errors="replace"), 0
    found: deque[str] = deque(maxlen=_TAIL_LINES)
    for each in reversed(ranks(history) if rank is None else [rank]):
        lines_before = 0
        for chunk in takewhile(lambda _: is_wanted(), _chunks(history, each)):
            plain = folded(chunk)
            if here := plain.count(needle):
                count += here
                lines = chunk.split(b"\n")
                places = [place for place, line in enumerate(plain.split(b"\n")) if needle in line]
                for place in places[-_TAIL_LINES:]:
                    content = around_match(lines[place])
                    found.append(f"{lines_before + place + 1}: {_as_text(content, each if rank is None else 0)}")
            lines_before += chunk.count(b"\n")
    return count, list(found)


@functools.cache
def _console() -> "Console":
    from rich.console import Console

    return Console(force_jupyter=False)


def _css(style: "Style") -> str:
    return style.get_html_style(None if style.bgcolor or style.reverse else _theme())


@functools.lru_cache(_TAIL_LINES * 4)
def _coloured(line: str) -> str:
    from rich.text import Text

    return "".join(
        f'<span style="{_css(style)}">{html.escape(text)}</span>' if style else html.escape(text)
        for text, style, _ in Text.from_ansi(line).render(_console())
    )


@functools.cache
def _theme() -> "TerminalTheme":
    """Return colours that can be read on both a light and a dark page."""
    from rich.terminal_theme import TerminalTheme

    grey = (135, 135, 135)
    colours = [grey, (229, 72, 77), (42, 157, 84), (190, 135, 10), (59, 130, 230), (190, 90, 200), (20, 155, 170), grey]
    return TerminalTheme(grey, grey, colours, colours)


def to_html(lines: Iterable[str]) -> str:
    """Return the lines as HTML, in which colour codes become styles and everything else is escaped."""
    return "\n".join(_coloured(line) if "\x1b" in line else html.escape(line) for line in lines)
