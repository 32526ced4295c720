"""A worker's questions. No time-out counts the wait for its partner, and one that hears no order goes on alone."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from pytest_llmperf.machine.inputs.watching import Watch
from pytest_llmperf.plugin.worker.link import Link
from pytest_llmperf.records.measurement import Key, Measurement
from pytest_llmperf.records.samples import Trial
from pytest_llmperf.runner import pacing
from pytest_llmperf.runner.messages import (
    BodyEnded,
    Counted,
    Decision,
    Go,
    Measured,
    Pooled,
    Question,
    Ready,
    Stop,
    Timed,
    WarmUp,
)
from pytest_llmperf.runner.settings import Settings


class Asking:
    def __init__(self, link: Link, settings: Settings, watch: Watch) -> None:
        self._link, self._watch = link, watch
        self._budget_s = settings.budget_s
        self._timer: tuple[pytest.Item, Any, float] | None = None
        self._measured: dict[Key, Measurement] = {}

    def ask(self, question: Question) -> Any:
        with self._off_the_timer(self._link.job.has_partner or isinstance(question, BodyEnded)), self._watch.waiting():
            return self._link.ask(question) or self._unasked(question)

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

    def _unasked(self, question: Question) -> object:
        """What the parent would most likely have said."""
        if isinstance(question, Ready):
            self._ready, self._trials = question, [list[Trial]() for _ in question.blanks]
            self._place = 0
            return Go(0, 0 if len(self._trials) > 1 else None)
        if isinstance(question, Timed):
            if question.process is None:
                return Stop()
            self._trials[self._place] += question.process.trials
            self._place = (self._place + 1) % len(self._trials)
            count, prompts = self._ready.trials, len(self._ready.blanks[0].prompts)
            more = pacing.wants_another_turn(self._trials, count=count, budget_s=self._budget_s, prompts=prompts)
            turn = len(self._trials[self._place]) if len(self._trials) > 1 else None
            return Go(self._place, turn) if self._place or more or self._ready.blanks[0].ends_by_itself else Stop()
        if isinstance(question, Measured):
            own = self._measured.setdefault(question.measurement.key, question.measurement)
            return Pooled(own, count=self._link.job.number == 1 and own.is_countable)
        if isinstance(question, Counted):
            return Pooled(self._measured[question.key])
        return Decision() if isinstance(question, BodyEnded) else WarmUp()
