"""What counts as a token in a callable's stream, on an injected clock."""

import asyncio
import tracemalloc
from functools import lru_cache
from itertools import count
from types import SimpleNamespace

import pytest

from pytest_llmperf.measure import items, kept_memory
from pytest_llmperf.measure.callable_subject import CallableSubject
from pytest_llmperf.records.errors import InvalidMeasurementError, TrialTimeoutError
from pytest_llmperf.records.formulas import decode_waits_us
from pytest_llmperf.records.metrics import summarize
from pytest_llmperf.records.samples import Trial
from support import injected
from support.injected import sleep, stream
from support.timing import timed

MIB = 2**20


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    injected.install(monkeypatch)


def observed(function, keywords=None, **plan):
    measurement = timed(CallableSubject(function, keywords or {}), **plan)
    return measurement.processes[0], summarize(measurement)


def spaced(*given):
    for item in given:
        sleep(0.1)
        yield item


@pytest.mark.parametrize("empty", ["", None, b""])
def test_empty_items_at_either_end_are_skipped(empty):
    process, figures = observed(lambda: spaced(empty, empty, "a", empty, "b", empty), {"new_tokens": 6})
    assert process.trials[0].token_times_s == (0.3, 0.4, 0.5)
    assert (figures["latency_s"], figures["call_s"], process.counted_so_since) == (0.5, 0.6, 2)


def test_a_bare_yield_can_mark_each_token():
    process, _ = observed(lambda: spaced(None, None))
    assert (process.trials[0].token_times_s, process.counted_so_since) == ((0.1, 0.2), 1)


@pytest.mark.parametrize(
    ("given", "answer_s"),
    [
        (["a", "b"], 0.1),
        (["<th", "ink>", "hm", "</think>", "\n\n", "a"], 0.6),
        (["hm", "</think>a"], 0.2),
        (["<think>", "hm"], None),
        ([{"message": {"thinking": "hm"}, "done": False}, {"message": {"content": "a"}, "done": False}], 0.2),
        ([7, 8], None),
    ],
)
def test_the_answer_begins_where_the_reasoning_ends(given, answer_s):
    assert observed(lambda: spaced(*given))[1]["answer_s"] == answer_s


@pytest.mark.parametrize("wrap", [str, lambda text: {"choices": [{"delta": {"reasoning": text}}]}])
def test_an_endless_stream_of_long_texts_ends_by_name_and_keeps_none(monkeypatch, wrap):
    monkeypatch.setattr(items, "MAX_NEW_TOKENS", 2000)
    tracemalloc.start()
    try:
        with pytest.raises(TrialTimeoutError, match="without ending"):
            observed(lambda: (wrap(f"{number:6000}") for number in count()))
        assert tracemalloc.get_traced_memory()[1] < MIB
    finally:
        tracemalloc.stop()


def test_a_cached_callable_is_invalid():
    answer = lru_cache(lambda: list(stream()))
    with pytest.raises(
        InvalidMeasurementError, match=r"400 ms on the first call .* Clear the cache in setup="
    ) as raised:
        observed(lambda: iter(answer()))
    assert raised.value.reason == "cache_hit"
    assert observed(lambda: spaced(*answer()), setup=answer.cache_clear)[1]["ttft_s"] == 0.5


def test_a_cache_that_takes_some_milliseconds_to_answer_is_invalid_too():
    calls = count()
    with pytest.raises(InvalidMeasurementError, match="a cache answers"):
        observed(lambda: stream(0.003, 0) if next(calls) else stream())


def test_a_first_call_that_compiles_for_each_token_is_no_cache():
    calls = count()
    assert observed(lambda: stream() if next(calls) else stream(gap_s=2))[1]["call_s"] == 0.4


def test_a_burst_that_lost_its_core_half_way_has_no_decode_speed():
    waits = (200_000, *[5] * 10, 8000, *[5] * 10)
    assert decode_waits_us(Trial(waits_us=waits, queued_us=8000)) == ()
    assert decode_waits_us(Trial(waits_us=waits, queued_us=0))


@pytest.mark.parametrize(("most_kept", "expected"), [(10**9, 3 * MIB), (128, 0), (0, 0)], ids=["leak", "cache", "none"])
def test_memory_counts_as_kept_unless_it_levels_off(monkeypatch, most_kept, expected):
    calls = []
    monkeypatch.setattr(kept_memory.gc, "collect", int)
    monkeypatch.setattr(kept_memory, "held_bytes", lambda: 3 * MIB * min(len(calls), most_kept))
    process, _ = observed(lambda: calls.append(1) or stream(0.01, 0.001), count_memory=True, warmup=0)
    assert process.kept_bytes == expected
    assert most_kept or len(calls) <= 6


def test_a_real_leak_is_seen():
    kept = []
    process, _ = observed(lambda: kept.append(b"x" * 40 * MIB) or stream(3), count_memory=True, warmup=0)
    assert process.kept_bytes == pytest.approx(40 * MIB, rel=0.05)


def test_what_the_allocator_holds_on_to_is_not_kept():
    before = kept_memory.held_bytes()
    blocks = [b"x" * (2000 + number % 2) for number in range(20_000)]
    grown = kept_memory.held_bytes() - before
    del blocks[:-1]  # The last one keeps the heap from shrinking.
    assert grown > 30 * MIB
    assert kept_memory.held_bytes() - before < 10 * MIB


def streamer_of_sixteen_tokens(skip_prompt):
    import torch
    from transformers import TextIteratorStreamer

    class InStep(TextIteratorStreamer):
        """Its generation moves on only when the reader has run dry, since the clock is shared."""

        def __next__(self):
            while self.text_queue.empty():
                next(steps, None)
            return super().__next__()

    def generate():
        yield streamer.put(torch.tensor([[1, 2, 3]]))
        for token in stream(0.3, 0.01):
            yield streamer.put(torch.tensor([token]))
        sleep(0.002)
        streamer.end()

    tokenizer = SimpleNamespace(decode=lambda ids, **_: "".join(f" w{id_}" for id_ in ids))
    streamer, steps = InStep(tokenizer, skip_prompt=skip_prompt), generate()
    return streamer


def by_yield_from(start):
    yield from start()


def by_a_loop(start):
    for text in start():
        yield text.upper()


async def asynchronously(start):
    for text in start():
        await asyncio.sleep(0)
        yield text


@pytest.mark.engine("transformers")
@pytest.mark.parametrize("skip_prompt", [False, True])
@pytest.mark.parametrize(
    "wrap", [lambda start: start(), by_yield_from, by_a_loop, lambda start: map(str, by_a_loop(start)), asynchronously]
)
def test_a_streamer_gives_an_item_for_each_token(wrap, skip_prompt):
    process, figures = observed(lambda: wrap(lambda: streamer_of_sixteen_tokens(skip_prompt)), {"new_tokens": 16})
    assert (len(process.trials[0].waits_us), figures["ttft_s"]) == (16, 0.3)
    assert figures["tokens_per_second"] == pytest.approx(100)
