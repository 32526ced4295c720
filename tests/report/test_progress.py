import io
import threading

import pytest

from pytest_llmperf.report import progress
from pytest_llmperf.runner.progress import Progress

ERASE = "\x1b[J"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def plain_and_narrow(monkeypatch):
    for name, value in {"COLUMNS": "60", "TERM": "xterm", "FORCE_COLOR": "1", "NO_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)


def test_a_log_gets_a_plain_line_for_each_round_and_after_a_silence(monkeypatch):
    log, now_s = io.StringIO(), 0
    monkeypatch.setattr(progress.time, "monotonic", lambda: now_s)
    with progress.Display(log) as display:
        for done, text in enumerate([None, None, None, "process 2", "process 2"]):
            now_s = 20 * done
            display.tell(Progress(text, done, 6 - done, 20 if done else None))
    assert log.getvalue().splitlines() == [
        "llmperf: measuring (about 1 min 20 s left)",
        "llmperf: process 2 (about 1 min 0 s left)",
    ]


def test_a_terminal_gets_a_bar_that_no_thread_redraws_and_that_gives_way():
    terminal, threads = Terminal(), threading.active_count()
    with progress.Display(terminal) as display:
        display.tell(Progress("[bold]\x1b" + "long " * 40, 1, 3, 10))
        display.tell("loading")
        assert threading.active_count() == threads
    bar, line_and_bar, rest = terminal.getvalue().split(ERASE)
    assert (line_and_bar, rest) == (f"llmperf: loading\n{bar}", "")
    assert "\N{BOX DRAWINGS HEAVY HORIZONTAL}" * 4 in bar
    assert "about 30 s left: [bold]\\x1blong" in bar
    assert len(bar) <= 60


def test_a_bar_that_is_drawn_again_counts_down_and_drops_a_time_that_has_run_out(monkeypatch):
    terminal, now_s = Terminal(), 0
    monkeypatch.setattr(progress.time, "monotonic", lambda: now_s)
    display = progress.Display(terminal)
    display.tell(Progress(None, 1, 3, 10))
    now_s = 20
    display.tell("loading")
    now_s = 40
    display.tell("loading")
    first, second, third = terminal.getvalue().split(ERASE)
    assert "about 30 s left" in first
    assert "about 10 s left" in second
    assert "left" not in third


def test_the_bar_stands_below_an_unfinished_line_and_the_cursor_returns():
    terminal = Terminal()
    progress.Display(terminal, column=lambda: 13).tell(Progress(None, 1, 1, 1))
    assert terminal.getvalue().startswith("\n")
    assert terminal.getvalue().endswith("\x1b[14G\x1b[1A")
