"""Reading a callable's stream, on an injected clock."""

import asyncio
import itertools
import time
from types import SimpleNamespace

import pytest

from pytest_llmperf.measure.callable_subject import CallableSubject
from pytest_llmperf.plugin.results.result import Result
from pytest_llmperf.records.errors import LimitError, TrialTimeoutError
from support import injected
from support.injected import sleep, stream
from support.timing import timed


@pytest.fixture
def clock(monkeypatch):
    injected.install(monkeypatch)


def observed(function, **plan):
    return timed(CallableSubject(function, {}), **plan)


def measure(function, **plan):
    return Result(observed(function, **plan))


def spaced(items, gap_s=0.1):
    for item in items:
        sleep(gap_s)
        yield item


@pytest.mark.usefixtures("clock")
class TestInjected:
    def test_the_first_token_is_kept_out_of_the_speed(self):
        result = measure(lambda: stream(first_s=1, gap_s=0.01, count=51))
        assert (result.ttft_s, result.latency_s) == (1, 1.5)
        assert result.tokens_per_second == pytest.approx(100)
        assert result.end_to_end_tokens_per_second == pytest.approx(34)
        assert len(result.token_times_s) == 51

    def test_a_stall_is_reported_with_its_position(self):
        result = measure(lambda: itertools.chain(stream(count=1), stream(first_s=0.5)))
        with pytest.raises(LimitError, match="token_gap_s is 500 ms before token 2, over the limit of 100 ms"):
            result.assert_token_gap(max_s=0.1)

    def test_each_limit_holds_at_its_figure_and_breaks_beyond(self):
        result = measure(stream)
        for check, holds, breaks in [
            (result.assert_tokens_per_second, 50, 51),
            (result.assert_ttft, 0.1, 0.09),
            (result.assert_token_gap, 0.02, 0.019),
            (result.assert_latency, 0.4, 0.39),
        ]:
            check(holds)
            with pytest.raises(LimitError):
                check(breaks)

    def test_what_is_unknown_fails_its_assertion(self):
        result = measure(lambda: stream(gap_s=0))
        assert (result.tokens_per_second, result.peak_memory_bytes) == (None, None)
        for check in (lambda: result.assert_tokens_per_second(0), lambda: result.assert_peak_memory(99)):
            with pytest.raises(LimitError, match="is unknown"):
                check()
        with pytest.raises(LimitError, match="is unknown"):
            result.assert_on_gpu()

    def test_setup_runs_before_every_call_off_the_clock(self):
        calls = []
        result = measure(
            lambda: (calls.append("call"), stream())[1], setup=lambda: (calls.append("setup"), sleep(9)), warmup=1
        )
        assert calls == ["setup", "call"] * 5
        assert result.ttft_s == 0.1

    def test_the_first_call_is_kept_apart_and_a_cache_is_suspected(self):
        waits = itertools.chain([2.0], itertools.repeat(0.1))
        seen = observed(lambda: stream(first_s=next(waits)), warmup=0)
        assert seen.processes[0].first_call_s == pytest.approx(2.3)
        assert {trial.waits_us[0] for trial in seen.processes[0].trials} == {100_000}
        assert "clear it in setup=" in seen.notes[0]
        assert observed(stream).notes == ()

    @pytest.mark.parametrize(
        ("items", "unit"), [([7, 8, 9], "tokens"), (["a", "", "b"], "items"), ([{}, {}, {}], "items")]
    )
    def test_every_item_counts(self, items, unit):
        process = observed(lambda: spaced(items)).processes[0]
        assert (process.unit, len(process.trials[0].waits_us)) == (unit, 3)

    @pytest.mark.parametrize(
        ("empty", "output"),
        [
            (
                {"choices": [{"delta": {"role": "assistant", "content": ""}}]},
                {"choices": [{"delta": {"content": "a"}}]},
            ),
            ({"choices": [], "usage": {}}, {"choices": [{"delta": {"reasoning_content": "a"}}]}),
            ({"choices": [{"text": "", "finish_reason": "stop"}]}, {"choices": [{"text": "a"}]}),
            (
                SimpleNamespace(choices=[SimpleNamespace(delta=SimpleNamespace(role="assistant", content=None))]),
                SimpleNamespace(choices=[SimpleNamespace(delta=SimpleNamespace(tool_calls=[{"index": 0}]))]),
            ),
            ({"message": {"content": ""}, "done": True}, {"message": {"content": "a"}, "done": False}),
            ({"type": "message_delta"}, {"type": "content_block_delta"}),
            ({"type": "response.created"}, {"type": "response.output_text.delta"}),
            (SimpleNamespace(type="AIMessageChunk", content=""), SimpleNamespace(type="AIMessageChunk", content="a")),
        ],
    )
    def test_a_chat_chunk_with_no_output_is_no_token(self, empty, output):
        assert measure(lambda: spaced([empty, output, output, empty])).token_times_s == (0.2, 0.3)

    @pytest.mark.parametrize("inside_a_loop", [False, True])
    def test_async_streams_run_on_one_loop(self, inside_a_loop):
        loops = set()

        async def tokens():
            loops.add(asyncio.get_running_loop())
            for token in stream():
                await asyncio.sleep(0)
                yield token

        async def request():
            sleep(0.4)
            return tokens()

        async def async_test():
            return measure(request)

        result = asyncio.run(async_test()) if inside_a_loop else measure(request)
        assert (result.ttft_s, len(loops)) == (0.5, 1)
        assert measure(tokens).tokens_per_second == pytest.approx(50)

    def test_an_endless_stream_ends_by_name(self):
        with pytest.raises(TrialTimeoutError, match="the callable count timed out: it gave 1,000,000 items"):
            measure(itertools.count)


def test_the_real_clock_never_reads_less_than_was_slept():
    def tokens():
        for wait_s in (0.05, 0.01, 0.01):
            time.sleep(wait_s)
            yield "a"

    result = measure(tokens, warmup=0)
    assert result.ttft_s >= 0.05
    assert result.tokens_per_second <= 100


@pytest.mark.engine("transformers")
def test_a_callables_memory_is_that_of_the_modules_that_it_runs():
    import torch

    layer, _unused = torch.nn.Linear(1024, 1024, bias=False), torch.nn.Linear(2048, 2048)

    def tokens():
        with torch.no_grad():
            yield layer(torch.ones(1024, 1024)).argmax()

    result = measure(tokens, trials=1, warmup=0, count_memory=True)
    assert result.peak_memory_bytes == pytest.approx(3 * 4 * 2**20, rel=0.05)
