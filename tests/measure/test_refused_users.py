"""Users who are turned away, on the injected clock."""

import asyncio
import itertools
import random
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from pytest_llmperf import InvalidMeasurementError
from pytest_llmperf.backends import failure
from pytest_llmperf.measure.callable_subject import CallableSubject
from pytest_llmperf.measure.deadline import Deadline
from pytest_llmperf.measure.kinds.load import LoadKind
from pytest_llmperf.measure.load import plan
from pytest_llmperf.measure.trials import TrialPlan
from pytest_llmperf.records.metrics import summarize
from support import injected
from support.timing import take_turns

pytestmark = pytest.mark.usefixtures("injected_loop")


class StatusError(Exception):
    def __init__(self, status, retry_after=None):
        self.response = SimpleNamespace(status_code=status, headers={"Retry-After": retry_after} if retry_after else {})


def four_at_a_time(error):
    """No two answers end at the very same moment, where the order of users would depend on Python's version."""
    active, draw = [], random.Random(0).random

    async def call():
        if len(active) == 4:
            raise error
        active.append(1)
        await asyncio.sleep(0.2 - 1e-4 * draw())
        active.pop()
        return "answer"

    return call


def run(call, users=5, requests=100):
    (level,) = plan.parse(users, None, requests, None, None, None)
    return take_turns(LoadKind([CallableSubject(call, {}, None)], 0, TrialPlan(Deadline(None)), level), 1)


@pytest.mark.parametrize(
    "error", [StatusError(429), StatusError(503), StatusError(429, "0"), StatusError(500), ConnectionError()], ids=repr
)
def test_one_user_in_five_is_one_failure_in_five(error):
    figures = summarize(run(four_at_a_time(error)))
    assert figures["error_rate"] == pytest.approx(0.2, abs=0.02)
    assert figures["requests_per_second"] == pytest.approx(20, rel=0.02)


@pytest.mark.parametrize(("retry_after", "refused"), [("1", 5), ("3600", 1), ("inf", 1)])
def test_a_user_waits_as_asked_and_the_run_does_not_wait_for_that(retry_after, refused):
    start_s = injected.now()
    found = run(four_at_a_time(StatusError(429, retry_after))).processes[0].under_load
    assert found.failed == {"HTTP 429": refused}
    assert found.requests_per_second == pytest.approx(20, rel=0.02)
    assert injected.now() - start_s < 7


def test_a_quota_that_is_used_up_ends_the_run():
    calls, start_s = itertools.count(), injected.now()

    async def call():
        if next(calls) > 2:
            raise StatusError(429, "20")
        await asyncio.sleep(0.2)
        return "answer"

    with pytest.raises(InvalidMeasurementError, match=r"Every request failed.*HTTP 429"):
        run(call, requests=1000)
    assert injected.now() - start_s < 61


@pytest.mark.parametrize(
    ("header", "wait_s"),
    [("2", 2), ("0.5", 0.5), (formatdate(10**9 + 30, usegmt=True), 30), ("-1", 0), ("nan", 0), ("soon", 0), ("", 0)],
)
def test_retry_after_is_seconds_or_a_date(monkeypatch, header, wait_s):
    monkeypatch.setattr(failure, "time", SimpleNamespace(time=lambda: 10**9))
    assert failure.Failure("HTTP 429", header).wait_s == wait_s
