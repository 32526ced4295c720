"""Lines of progress in the user's terminal."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import pytest

from pytest_llmperf.machine import device_lock
from pytest_llmperf.report.explanation import printable
from pytest_llmperf.report.workflow_commands import escape_commands


def say(config: pytest.Config, text: str, *, even_if_quiet: bool = False) -> None:
    terminal: Any = config.pluginmanager.get_plugin("terminalreporter")
    capture: Any = config.pluginmanager.get_plugin("capturemanager")
    if terminal is None or (config.getoption("verbose") < 0 and not even_if_quiet):
        return
    # Only a test that runs in this process is being captured.
    with capture.global_and_fixture_disabled() if capture else nullcontext():
        terminal.write_line(escape_commands(f"llmperf: {printable(text)}"), yellow=even_if_quiet, light=True)
        terminal.flush()


def holding_devices(config: pytest.Config) -> AbstractContextManager[None]:
    """The wait for them lies between tests, so no time-out counts it. It is told, or the job would seem to hang."""
    return device_lock.held(partial(say, config, even_if_quiet=True))
