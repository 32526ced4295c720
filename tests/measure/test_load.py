"""Requests that overlap, on the injected clock, so that each figure has one right value."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

from pytest_llmperf import InputError, InvalidMeasurementError
from pytest_llmperf.backends.pytorch import devices
from pytest_llmperf.judge.outcomes import judge
from pytest_llmperf.measure.callable_subject import CallableSubject
from pytest_llmperf.measure.deadline import Deadline
from pytest_llmperf.measure.kinds.load import LoadKind
from pytest_llmperf.measure.load import plan
from pytest_llmperf.measure.trials import TrialPlan
from pytest_llmperf.records.metrics import resolve_tolerances, summarize
from support import injected
from support.records import measurement
from support.timing import take_turns

TENSOR = SimpleNamespace(is_cuda=True, dtype="int64")


pytestmark = pytest.mark.usefixtures("injected_loop")


def service(slots=99, first_s=0.1, fail_every=0, stall_s=0, late=False, tokens=11):
    """An answer takes 0.2 s."""
    room, calls, active = asyncio.Semaphore(slots), itertools.count(1), []

    async def answer():
        answer.calls = next(calls)
        if fail_every and not answer.calls % fail_every:
            raise ConnectionError("a secret")
        async with room:
            active.append(1)
            for token in range(tokens):
                await asyncio.sleep(0.01 if token else first_s * (len(active) if late else 1))
                await asyncio.sleep(max(0, stall_s - injected.now() % 5))
                yield token
            active.pop()

    return answer


def run(function, users=None, rate=None, requests=None, slo=None, timeout_s=None, prompts=(None,)):
    (level,) = plan.parse(users, rate, requests, slo, None, None)
    subjects = [CallableSubject(function, {}, prompt) for prompt in prompts]
    return take_turns(LoadKind(subjects, 0, TrialPlan(Deadline(timeout_s)), level), 1)


def figures(*arguments, **keywords):
    return {
        name: value and pytest.approx(value, rel=0.011)
        for name, value in summarize(run(*arguments, **keywords)).items()
    }


def test_users_give_the_figures_of_the_steady_state():
    found = figures(answer := service(), users=4, requests=40, slo={"ttft_s": 0.2})
    assert [found[name] for name in ("ttft_s", "latency_s", "latency_p95_s", "tokens_per_second")] == [
        0.1,
        0.2,
        0.2,
        100,
    ]
    assert [found[f"{name}_per_second"] for name in ("requests", "goodput", "output_tokens")] == [20, 20, 220]
    assert found["error_rate"] == 0
    assert answer.calls <= plan.parse(4, None, 40, None, None, None)[0].most_sent(None)


def test_users_who_queue_wait_for_it():
    found = figures(service(slots=1), users=4, slo={"ttft_s": 0.2})
    assert (found["ttft_s"], found["requests_per_second"], found["goodput_per_second"]) == (0.7, 5, 0)


def test_arrivals_are_the_same_each_time_and_keep_the_rate():
    first, second = (run(service(slots=2), rate=5).processes[0].under_load for _ in range(2))
    assert first.spread_us == pytest.approx(second.spread_us, abs=2)
    assert first.spread_us[-1] > 1.3 * first.spread_us[0]
    assert (first.requests, first.requests_per_second) == (50, pytest.approx(5, rel=0.02))


def test_a_rate_beyond_the_target_shows_its_queue_and_its_true_throughput():
    found = summarize(run(service(slots=1), rate=10, requests=200))
    assert found["requests_per_second"] == pytest.approx(5, rel=0.02)
    assert found["latency_s"] > 10


def test_a_target_that_blocks_everything_cannot_hide_the_requests_that_were_due():
    calls = itertools.count()

    async def call():
        injected.sleep(3 if next(calls) == 50 else 0.001)

    assert summarize(run(call, rate=10, requests=100))["latency_p95_s"] > 2


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("item", ["word", 1, None, TENSOR, {"step": 1}])
def test_an_item_waits_for_the_gpu(monkeypatch, is_async, item):
    queued = []
    monkeypatch.setattr(devices, "stream_waiter", lambda: lambda: queued and injected.sleep(queued.pop()))

    def stream():
        injected.sleep(0.01)
        queued.append(0.3)
        yield item

    async def on_the_loop():
        yield next(stream())

    found = figures(on_the_loop if is_async else stream, users=1, requests=10)
    assert (found["ttft_s"], found["latency_s"]) == (0.31, 0.31)


def test_failed_requests_are_counted_and_not_timed():
    process = run(service(fail_every=2), users=2, requests=100).processes[0]
    assert (process.under_load.failed, process.under_load.latency_s) == ({"ConnectionError": 51}, pytest.approx(0.2))
    assert process.under_load.requests_per_second == pytest.approx(10, rel=0.02)


def test_one_long_answer_among_short_ones_is_no_sign_of_a_cache():
    found = run(lambda text: service(tokens=500 if text == "long" else 11)(), users=2, prompts=["long", "a", "b"])
    assert (summarize(found)["latency_s"], found.notes, found.processes[0].output) == (pytest.approx(0.2), (), None)


def test_an_excuse_in_place_of_a_stream_is_a_failure_and_no_fast_answer():
    async def answer(text):
        return "Sorry, that failed." if text == "bad" else service()()

    found = run(answer, users=2, requests=40, prompts=["good", "bad"]).processes[0].under_load
    assert (found.failed, found.latency_s) == ({"unstable_workload": 20}, pytest.approx(0.2))


@pytest.mark.parametrize("name", ["ttft_s", "tokens_per_second"])
def test_a_finished_value_cannot_meet_an_slo_on_its_tokens(name):
    with pytest.raises(InputError, match=f"has no {name}"):
        run(lambda: asyncio.sleep(0.1), users=1, slo={name: 1})


def test_a_request_that_hangs_fails_and_a_run_of_failures_is_invalid():
    calls = itertools.count()

    async def call():
        await asyncio.sleep(0.1 if next(calls) != 20 else 10**6)

    assert run(call, users=2, requests=50, timeout_s=60).processes[0].under_load.failed == {"timed out": 1}

    async def only_alone():
        await asyncio.sleep(0.1)
        assert next(calls) < 3

    calls = itertools.count()
    with pytest.raises(InvalidMeasurementError, match=r"Every request failed.*AssertionError"):
        run(only_alone, users=2, requests=9)


@pytest.mark.parametrize(
    ("fault", "metric", "cause"),
    [
        ({"slots": 1}, "ttft_s", "queueing: 0.5 answers stream at once, down from 2.0"),
        ({"late": True}, "ttft_s", "only among other requests: alone, the wait is 100 ms -> 100 ms"),
        ({"stall_s": 1}, "requests_per_second", "stalls: no request got anything for 1."),
        ({"fail_every": 20}, "error_rate", "requests (ConnectionError: "),
    ],
)
@pytest.mark.parametrize("paired", [False, True])
def test_each_fault_is_red_with_its_cause(fault, metric, cause, paired):
    def side(**how):
        return measurement(kind="load", processes=tuple(run(service(**how), users=4).processes[0] for _ in range(3)))

    old = side()
    assert judge(side(), old, resolve_tolerances(), paired=paired).verdict == "pass"
    outcome = judge(side(**fault), old, resolve_tolerances(), paired=paired)
    assert (outcome.verdict, outcome.metrics[metric].verdict) == ("regressed", "regressed")
    assert any(cause in each for each in outcome.causes), outcome.causes


def test_an_answer_that_shrinks_is_no_gain():
    old, new = (measurement(kind="load", processes=run(service(tokens=n), users=4).processes) for n in (11, 1))
    assert judge(new, old, resolve_tolerances()).reason == "output_lost"


def test_failures_as_common_as_before_pass_and_one_is_no_proof():
    def verdict(before, now):
        old, new = (
            measurement(kind="load", processes=run(service(fail_every=n), users=4, requests=40).processes * count)
            for n, count in ((before, 5), (now, 1))
        )
        return judge(new, old, resolve_tolerances()).metrics["error_rate"].verdict

    assert (verdict(20, 15), verdict(0, 30), verdict(0, 2)) == ("pass", "inconclusive", "regressed")


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({}, "Give users="),
        ({"users": 1, "rate": 1}, "but not both"),
        ({"users": 1025}, "1 to 1,024"),
        ({"users": [1, 2.5]}, "whole number"),
        ({"users": itertools.count(1)}, "1 to 32"),
        ({"rate": 10_001}, "at most 10,000"),
        ({"rate": float("nan")}, "above 0"),
        ({"rate": 1e-4}, "over a day"),
        ({"users": 1, "requests": 100_001}, "1 to 100,000"),
        ({"users": 1, "slo": {"ttft": 1}}, "Did you mean 'ttft_s'"),
    ],
)
def test_load_past_a_limit_is_refused(arguments, error):
    with pytest.raises(InputError, match=error):
        run(service(), **arguments)
