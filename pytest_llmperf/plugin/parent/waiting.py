"""Waiting for this job's turn on the devices. It happens between tests, so no test's time-out counts it."""

from contextlib import AbstractContextManager
from typing import Any

import pytest

from pytest_llmperf.machine import device_lock
from pytest_llmperf.report.explanation import printable


def for_devices(config: pytest.Config) -> AbstractContextManager[None]:
    terminal: Any = config.pluginmanager.get_plugin("terminalreporter")

    def say(text: str) -> None:
        """With -q too, or the job would seem to hang."""
        if terminal is not None:
            terminal.write_line(f"llmperf: {printable(text)}", yellow=True)
            terminal.flush()

    return device_lock.held(say)
