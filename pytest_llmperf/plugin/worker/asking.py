"""A worker's questions. No time-out counts the wait for its siblings, or for an old side to be built."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from pytest_llmperf.machine import idling
from pytest_llmperf.machine.inputs.watching import Watch
from pytest_llmperf.plugin.worker.imports import Relay
from pytest_llmperf.plugin.worker.link import Link
from pytest_llmperf.runner.messages import BodyEnded, Loaded, Measured, Question, Started, Timed


class Asking:
    def __init__(self, link: Link, watch: Watch, relay: Relay) -> None:
        self._link, self._watch, self._relay = link, watch, relay
        self._timer: tuple[pytest.Item, Any, float] | None = None

    def ask(self, question: Question) -> Any:
        has_siblings = self._link.job.has_siblings
        if isinstance(question, Loaded):
            self._relay.stop()
        if isinstance(question, Started):  # The parent has been reporting on the test before.
            self._watch.ignore_opened()
        if has_siblings and not isinstance(question, Timed):  # After a trial, the parent's order decides.
            idling.come_to_rest()
        with self._off_the_timer(has_siblings or isinstance(question, Measured | BodyEnded)), self._watch.waiting():
            return self._link.ask(question)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> None:
        self._timer = item, settings, time.monotonic()

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_cancel_timer(self) -> None:
        self._timer = None

    @contextmanager
    def _off_the_timer(self, may_take_long: bool) -> Iterator[None]:
        if not (self._timer and may_take_long and threading.current_thread() is threading.main_thread()):
            yield
            return
        item, settings, since_s = self._timer
        left = settings._replace(timeout=max(round(settings.timeout - (time.monotonic() - since_s), 3), 1e-3))
        item.config.hook.pytest_timeout_cancel_timer(item=item)
        yield
        item.config.hook.pytest_timeout_set_timer(item=item, settings=left)
