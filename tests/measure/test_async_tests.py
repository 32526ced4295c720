"""Measuring from inside a test's own event loop."""

import asyncio

import pytest

from pytest_llmperf.measure.callable_subject import CallableSubject
from pytest_llmperf.measure.deadline import Deadline
from pytest_llmperf.measure.kinds.load import LoadKind
from pytest_llmperf.measure.load import plan
from pytest_llmperf.measure.trials import TrialPlan
from pytest_llmperf.records.errors import TrialTimeoutError
from pytest_llmperf.records.metrics import summarize
from support.timing import take_turns, timed


@pytest.fixture
def run(injected_loop):
    return injected_loop.run_until_complete


def alone(function):
    return summarize(timed(CallableSubject(function, {}), timeout_s=5))


def two_users(function):
    (level,) = plan.parse(2, None, 40, None, None, None)
    return summarize(take_turns(LoadKind([CallableSubject(function, {})], 0, TrialPlan(Deadline(5)), level), 1))


@pytest.mark.parametrize(("measure", "latency_s"), [(alone, 0.1), (two_users, 0.2)])
def test_an_engine_may_be_a_task_of_the_test(run, measure, latency_s):
    async def main():
        requests = asyncio.Queue()

        async def engine():
            while answer := await requests.get():
                await asyncio.sleep(0.1)
                answer.put_nowait("a token")

        async def ask():
            requests.put_nowait(answer := asyncio.Queue())
            yield await answer.get()

        task, test = asyncio.create_task(engine()), asyncio.current_task()
        found = measure(ask)
        assert asyncio.current_task() is test
        requests.put_nowait(None)
        await task
        return found

    found = run(main())
    assert (found["latency_s"], found["error_rate"] or 0) == (pytest.approx(latency_s, rel=0.02), 0)


def test_a_semaphore_may_be_bound_to_the_loop_and_other_tasks_survive(run):
    room = asyncio.Semaphore(1)

    async def ask():
        async with room:
            await asyncio.sleep(0.1)

    async def measuring():
        return two_users(ask)

    async def main():
        await asyncio.gather(ask(), ask())
        return await asyncio.gather(measuring(), *(asyncio.sleep(0, number) for number in range(9)))

    found, *others = run(main())
    assert (found["latency_s"], found["error_rate"], others) == (pytest.approx(0.2, rel=0.02), 0, [*range(9)])


@pytest.mark.parametrize("is_async", [False, True])
def test_a_time_out_says_if_the_loop_stood_still(is_async):
    async def main():
        loop, never = asyncio.get_running_loop(), asyncio.Event().wait
        call = never if is_async else lambda: asyncio.run_coroutine_threadsafe(never(), loop).result(30)
        with pytest.raises(TrialTimeoutError) as raised:
            timed(CallableSubject(call, {}), timeout_s=0.1)
        return str(raised.value)

    assert ("event loop was blocked" in asyncio.run(main())) != is_async
