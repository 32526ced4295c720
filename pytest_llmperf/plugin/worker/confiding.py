"""Notes the secrets that only a worker's variables hold, and tells the parent, which must cut them from a crash."""

from collections.abc import Generator

import pytest

from pytest_llmperf.plugin.worker.link import Link
from pytest_llmperf.records import scrubbing
from pytest_llmperf.runner.messages import Private


class Confiding:
    def __init__(self, link: Link) -> None:
        if not link.behind_a_command:  # A command such as `docker run` may log what a worker says.
            scrubbing.listeners.append(lambda texts: link.tell(Private(texts)))
        scrubbing.keep_private()

    def pytest_collectreport(self) -> None:
        scrubbing.keep_private()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            scrubbing.keep_private()

    def pytest_runtest_logreport(self) -> None:
        """Before a fixture's teardown takes its variable away."""
        scrubbing.keep_private()
