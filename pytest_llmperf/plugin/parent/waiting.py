"""Waiting for this job's turn on the devices. It happens between tests, so no test's time-out counts it."""

from collections.abc import Generator
from contextlib import AbstractContextManager
from typing import Any

import pytest

from pytest_llmperf.machine import turns
from pytest_llmperf.plugin import selection
from pytest_llmperf.report.explanation import printable


def turn(config: pytest.Config) -> AbstractContextManager[None]:
    terminal: Any = config.pluginmanager.get_plugin("terminalreporter")

    def say(text: str) -> None:
        """With -q too, or the job would seem to hang."""
        if terminal is not None:
            terminal.write_line(f"llmperf: {printable(text)}", yellow=True)
            terminal.flush()

    return turns.turn(say)


class InProcessTurn:
    """Models stay loaded from one test to the next, so the turn lasts for the whole run."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        if not any(map(selection.is_ours, session.items)):
            return (yield)
        with turn(session.config):
            return (yield)
