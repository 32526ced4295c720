"""Progress in the user's terminal."""

import sys
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import pytest

from pytest_llmperf.machine import device_lock
from pytest_llmperf.report.progress import Display
from pytest_llmperf.runner.progress import Progress

_DISPLAY = pytest.StashKey[Display]()


def say(config: pytest.Config, said: str | Progress, *, even_if_quiet: bool = False) -> None:
    terminal: Any = config.pluginmanager.get_plugin("terminalreporter")
    capture: Any = config.pluginmanager.get_plugin("capturemanager")
    if terminal is None:
        return

    def write_line(line: str) -> None:
        if even_if_quiet or config.getoption("verbose") >= 0:
            terminal.write_line(line, yellow=even_if_quiet, light=True)
            terminal.flush()

    # Only a test that runs in this process is being captured.
    with capture.global_and_fixture_disabled() if capture else nullcontext():
        terminal.flush()
        display(config).tell(said, write_line)


def display(config: pytest.Config) -> Display:
    if _DISPLAY not in config.stash:
        config.stash[_DISPLAY] = Display(sys.stdout, lambda: config.get_terminal_writer().width_of_current_line)
    return config.stash[_DISPLAY]


def holding_devices(config: pytest.Config) -> AbstractContextManager[None]:
    """The wait lies between tests, so no time-out counts it. It is printed even under -q, or the job seems to hang."""
    return device_lock.held(partial(say, config, even_if_quiet=True))
