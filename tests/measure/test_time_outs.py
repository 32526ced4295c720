"""However a callable fails to end, its trial does, with an error that names it."""

import asyncio
import functools
import signal
import time
from contextlib import closing, suppress

import pytest

from pytest_llmperf.measure import deadline, event_loop, items
from pytest_llmperf.measure.callable_subject import CallableSubject
from pytest_llmperf.records.errors import TrialTimeoutError
from support.timing import timed

NEVER_S = 60
ONLY_A_ROLE = {"choices": [{"delta": {"role": "assistant"}}]}


def never_returns():
    time.sleep(NEVER_S)


def stalls():
    yield 1
    time.sleep(NEVER_S)


def trickles():
    while True:
        time.sleep(0.01)
        yield 1


def retries_on_any_error():
    for _ in range(3):
        with suppress(Exception):
            time.sleep(NEVER_S)
    yield 1


def ends_on_any_error():
    yield 1
    with suppress(Exception):
        time.sleep(NEVER_S)


async def is_never_answered():
    await asyncio.sleep(NEVER_S)


async def stalls_async():
    yield 1
    await asyncio.sleep(NEVER_S)


async def hangs_in_its_clean_up():
    async def inner():
        try:
            yield 1
        finally:
            await asyncio.sleep(NEVER_S)

    left_open.append(stream := inner())
    yield await anext(stream)
    await asyncio.sleep(NEVER_S)


def floods(item=1):
    while True:
        yield item


async def floods_async(item=1):
    while True:
        yield item


left_open = []


@pytest.fixture(params=["plain test", "async test"])
def measure(request, monkeypatch):
    monkeypatch.setattr(deadline, "_RINGS_AGAIN_S", 0.05)
    monkeypatch.setattr(event_loop, "_CLEANUP_S", 0.05)

    def plain(function, timeout_s):
        started = time.monotonic()
        try:
            timed(CallableSubject(function, {}), timeout_s=timeout_s)
        finally:
            assert time.monotonic() - started < NEVER_S, "it ended by itself"
            assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)

    async def inside_a_loop(*arguments):
        plain(*arguments)

    def in_an_async_test(*arguments):
        with closing(asyncio.new_event_loop()) as loop:  # asyncio.run() would sit through the clean-up that hangs.
            loop.run_until_complete(inside_a_loop(*arguments))

    return plain if request.param == "plain test" else in_an_async_test


@pytest.mark.parametrize(
    "function",
    [
        never_returns,
        stalls,
        trickles,
        retries_on_any_error,
        ends_on_any_error,
        is_never_answered,
        stalls_async,
        hangs_in_its_clean_up,
    ],
)
def test_a_hanging_callable(measure, function):
    with pytest.raises(TrialTimeoutError, match=rf"the callable {function.__name__} timed out after 0\.1 s"):
        measure(function, 0.1)


@pytest.mark.parametrize("function", [floods, floods_async])
@pytest.mark.parametrize("item", [1, ONLY_A_ROLE], ids=["tokens", "empty chunks"])
def test_an_endless_fast_stream_ends_even_with_no_time_limit(measure, monkeypatch, function, item):
    monkeypatch.setattr(items, "MAX_NEW_TOKENS", 1000)
    with pytest.raises(TrialTimeoutError, match=f"the callable {function.__name__} timed out: it gave 1,000 items"):
        measure(functools.partial(function, item), None)
