"""Progress: on a terminal a bar with the time left, and in a log a plain line now and then.

No thread redraws the bar, since that would take a core from a trial. It moves when it is told of progress.
"""

import time
from collections.abc import Callable
from typing import TextIO

from rich.console import Console
from rich.control import Control
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from pytest_llmperf.records.scrubbing import scrub
from pytest_llmperf.report.lines import printable
from pytest_llmperf.report.workflow_commands import escape_commands
from pytest_llmperf.runner.progress import Progress

_BAR_WIDTH = 16
_QUIET_S = 30.0
_ERASE_BELOW = "\x1b[J"


class Display:
    """Leaving the block takes the bar away."""

    def __init__(self, stream: TextIO, column: Callable[[], int] = lambda: 0) -> None:
        """`column` says how much of the cursor's line is written. The bar then stands on the next one."""
        self._stream, self._column = stream, column
        self._console = Console(file=stream)
        self._has_bar = stream.isatty() and not (self._console.is_dumb_terminal or self._console.legacy_windows)
        self._latest: Progress | None = None
        self._is_drawn = False
        self._last_line_s = self._latest_s = time.monotonic()

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def tell(self, said: str | Progress, write_line: Callable[[str], object] | None = None) -> None:
        was_drawn = self._is_drawn
        self.clear()
        if text := self._note(said) if isinstance(said, Progress) else said:
            (write_line or self._print)(escape_commands(f"llmperf: {printable(scrub(text, is_ours=True))}"))
            self._last_line_s = time.monotonic()
        if self._has_bar and self._latest and (was_drawn or isinstance(said, Progress)):
            self._draw(self._latest)

    def clear(self) -> None:
        """Before anything else is printed."""
        if self._is_drawn:
            self._is_drawn = False
            print(_ERASE_BELOW, end="", file=self._stream, flush=True)

    def _note(self, progress: Progress) -> str | None:
        """The line for a log, if one is due."""
        is_new = progress.text and progress.text != (self._latest and self._latest.text)
        self._latest, self._latest_s = progress, time.monotonic()
        if self._has_bar or not (is_new or time.monotonic() - self._last_line_s >= _QUIET_S):
            return None
        return _title(progress) + (f" ({left})" if (left := _time_left(progress)) else "")

    def _draw(self, progress: Progress) -> None:
        width = self._console.width
        line = Table.grid(Column(width=_BAR_WIDTH), Column(no_wrap=True), Column(ratio=1), padding=(0, 1), expand=True)
        title = Text(printable(scrub(_title(progress), is_ours=True)), no_wrap=True, overflow="ellipsis")
        left = _time_left(progress, time.monotonic() - self._latest_s)
        line.add_row(ProgressBar(progress.done + progress.left, progress.done), left and f"{left}:", title)
        with self._console.capture() as drawn:
            self._console.print(line, width=width - 1)
        bar, column = drawn.get().partition("\n")[0], self._column() % width
        text = f"\n{bar}{Control.move_to_column(column, -1)}" if column else f"{bar}\r"
        self._is_drawn = True
        print(text, end="", file=self._stream, flush=True)

    def _print(self, line: str) -> None:
        print(line, file=self._stream, flush=True)


def _title(progress: Progress) -> str:
    return progress.text or "measuring"


def _time_left(progress: Progress, elapsed_s: float = 0.0) -> str:
    """A bar is drawn again after each line of text, and by then its estimate may have run out."""
    if progress.each_s is None or (left_s := progress.left * progress.each_s - elapsed_s) < 0:
        return ""
    minutes, seconds = divmod(max(1, round(left_s)), 60)
    return f"about {f'{minutes} min ' if minutes else ''}{seconds} s left"
