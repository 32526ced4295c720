"""What a server's counts mean: those in its answers, at /metrics, and of its memory."""

import json
import sys
from contextlib import closing
from itertools import accumulate

import pytest

from pytest_llmperf import InvalidMeasurementError
from pytest_llmperf.backends import ModelSpec, Reply
from pytest_llmperf.backends.engines import openai
from pytest_llmperf.backends.engines.openai.connection import Connection
from pytest_llmperf.backends.engines.openai.reports import Report
from pytest_llmperf.backends.engines.openai.stream import Stream
from pytest_llmperf.backends.random_models import checkpoint
from pytest_llmperf.explain import output, serving
from pytest_llmperf.measure import chunks, kept_memory
from pytest_llmperf.measure.model_subject import ModelSubject
from pytest_llmperf.records.metrics import summarize
from pytest_llmperf.records.workload import Workload
from support import injected, paced_server
from support.servers import DONE, LLAMA_SERVER, chunk, usage
from support.timing import timed

MIB = 2**20
SENTENCE = "The user wants a short description of a river, so I should plan for a few lines of it. "


@pytest.fixture
def measure(monkeypatch):
    """Floats in a script are waits, on the injected clock."""
    injected.install(monkeypatch)
    monkeypatch.setattr(Connection, "get", lambda *_: None)

    def parts(script):
        for item in script:
            if isinstance(item, float):
                injected.sleep(item)
            else:
                yield item if isinstance(item, bytes) else f"data: {json.dumps(item)}\n\n".encode()

    def run(*script, **workload):
        monkeypatch.setattr(Connection, "post", lambda _, path, body, stream, tag: stream.read(parts(script)))
        with closing(openai.load(ModelSpec("m", "openai", options={"base_url": "http://127.0.0.1:1"}))) as engine:
            return timed(ModelSubject("m", engine, Workload.from_keywords(workload)), warmup=0)

    return run


def words(count, field="content", text=" word", wait=0.01):
    return [item for _ in range(count) for item in (wait, chunk(**{field: text}))]


def end(completion, reasoning=None, finish="length", **more):
    details = {"completion_tokens_details": {"reasoning_tokens": reasoning}}
    return [chunk(finish), usage(completion, **details, **more), DONE]


TAGGED = [*words(1, text="<think>"), *words(46), *words(1, text="</think>")]
REASONING = {
    "in its field": ([*words(48, "reasoning"), *words(16), *end(64, 48)], 64, "tokens", 1),
    "between tags": ([*TAGGED, *words(16), *end(64, 48)], 64, "tokens", 3),
    "opened in the prompt": ([*words(1), *TAGGED[2:], *words(16), *end(64, 48)], 64, "tokens", 3),
    "and never closed": ([*words(64), *end(64, 64)], 64, "tokens", 3),
    "hidden": ([0.48, *words(16), *end(64, 48)], 16, "tokens", 1),
    "hidden in the sum": ([0.48, *words(16), *end(64)], 16, "chunks", 3),
    "a little in the sum": ([0.16, *words(48, text=" wonderful"), *end(64)], 48, "chunks", 3),
    "summed up": ([0.48, *words(4, "reasoning"), *words(16), *end(64, 48)], 20, "chunks", 3),
    "in sentences": ([0.48, *words(4, "reasoning", SENTENCE), *words(16), *end(64, 48)], 20, "chunks", 3),
    "in one sentence": ([0.48, *words(1, "reasoning", SENTENCE), *words(16), *end(64, 48)], 17, "chunks", 3),
    "on top, hidden": ([0.48, *words(16), *end(16, 48, total_tokens=580)], 16, "tokens", 3),
    "on top, with no total": ([0.48, *words(16), *end(16, 48)], 16, "tokens", 3),
    "on top, streamed": ([*words(16, "reasoning"), *words(48), *end(48, 16, total_tokens=580)], 64, "tokens", 3),
    "within the total": ([0.16, *words(48), *end(64, 16, total_tokens=580)], 48, "tokens", 1),
}


@pytest.mark.parametrize("new_tokens", [64, "natural"])
@pytest.mark.parametrize(("script", "count", "unit", "edition"), REASONING.values(), ids=REASONING)
def test_the_speed_is_the_same_wherever_the_reasoning_is(measure, new_tokens, script, count, unit, edition):
    found = measure(*script, new_tokens=new_tokens)
    assert summarize(found)["tokens_per_second"] == pytest.approx(100)
    assert (len(found.trials[0].waits_us), found.unit, found.processes[0].counted_so_since) == (count, unit, edition)
    assert any("therefore given in chunks" in note for note in found.notes) == (unit == "chunks")


@pytest.mark.parametrize("text", [" a b c d", "1234", "河水流过", "🌊", "abcdabcdabcdabcd", " de rivière"])
def test_dense_text_after_a_long_prefill_is_no_hidden_reasoning(measure, text):
    found = measure(9.0, *words(8, "reasoning", text, 0.04), *words(8, text=text, wait=0.04), *end(64, 32))
    assert (summarize(found)["tokens_per_second"], found.unit) == (pytest.approx(100), "tokens")


def test_an_engine_that_gives_no_text_keeps_its_count():
    times, seen = chunks.token_times(list(accumulate([9, 0.1, 0.1])), Reply(in_chunks=True, new_tokens=12))
    assert (len(times), seen.in_chunks) == (12, False)


def call(text):
    return chunk(tool_calls=[{"index": 0, "function": {"name": "save", "arguments": text}}])


@pytest.mark.parametrize("thought", [" word", " well, yes"])
def test_no_estimate_of_a_chunks_tokens_is_a_cause(measure, thought):
    thinking = words(8, "reasoning_content", thought)
    old = measure(*thinking, *[0.01, call("a")] * 24, *end(32), new_tokens=32)
    new = measure(*thinking, 0.24, call("a" * 24), *end(32), new_tokens=32)
    assert list(output.changes(old, new, ["token_gap_s"])) == [
        "buffering: output is held back for 240 ms, and then comes at once",
        "tokens in a chunk: 1.00 -> 3.56",
    ]
    assert thought != " word" or new.trials[0].waits_us == (*[10_000] * 8, 240_000, *[0] * 23)


def test_more_reasoning_in_chunks_of_several_tokens_is_named_in_chunks(measure):
    old, new = (
        measure(*words(count, "reasoning", " a b"), *words(32 - count, text=" a b"), *end(64)) for count in (4, 20)
    )
    assert list(output.changes(old, new, ["answer_s"])) == ["reasoning: 4 -> 20 chunks before the answer"]


def test_an_answer_that_a_grammar_ends_is_told_what_works(measure):
    script = [*words(14), *end(14, finish="stop")]
    with pytest.raises(InvalidMeasurementError, match='give new_tokens="natural"'):
        measure(*script)
    assert summarize(measure(*script, new_tokens="natural"))["latency_s"] == pytest.approx(0.14)


def queued(labels, requests, each_s):
    name = "vllm:request_queue_time_seconds"
    return f"{name}_sum{{{labels}}} {requests * each_s}\n{name}_count{{{labels}}} {requests}\n"


@pytest.mark.parametrize(
    ("ours", "queue_s"),
    [
        (queued('engine="0",model_name="m"', 10, 0.001), 0.001),
        (queued('model="m"', 10, 0.001), 0.001),
        (queued('model_name="as in the answers"', 10, 0.001), 0.001),
        (queued('engine="0",model_name="m"', 5, 0.001) + queued('engine="1",model_name="m"', 5, 0.003), 0.002),
        (queued('engine="0"', 10, 0.001), 0.001),
        ("", None),
    ],
)
def test_metrics_of_other_models_are_left_out(ours, queue_s):
    other = 'base_model_name="m",model_name="m-large"'
    pages = [queued(other, 10, 2), queued(other, 100, 2) + ours]
    report, answer = Report(lambda: pages.pop(0), "m"), Stream(lambda: None)
    answer.model = "as in the answers"
    report.note(answer)
    assert report.finish().get("queue_s") == queue_s


def watched(monkeypatch, command, **workload):
    monkeypatch.setattr(kept_memory, "_MOST_ROUNDS", 3)
    with closing(openai.serve(ModelSpec("m", "openai"), [*command, "--port", "{port}"], 60)) as engine:
        return timed(ModelSubject("m", engine, Workload.from_keywords(workload)), count_memory=True, warmup=1)


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        pytest.param(["--reuse"], 0, id="a cache"),
        pytest.param(["--reuse", "--keep", str(2 * MIB)], 2 * MIB, id="a leak beside it"),
        pytest.param([], 4 * MIB, id="prompts that are kept for nothing"),
    ],
)
def test_a_cache_of_prompts_is_no_leak_and_hides_none(monkeypatch, flags, kept):
    command = [sys.executable, paced_server.__file__, "--first", "0", "--keep-a-prompt", str(4 * MIB), *flags]
    found = watched(monkeypatch, command, prompt_tokens=300, new_tokens=1)
    assert found.processes[0].kept_bytes == pytest.approx(kept, rel=0.1)
    assert any("--cache-ram 0" in cause for cause in serving.changes(found, found, ["kept_bytes"])) == bool(kept)


@pytest.mark.program("llama-server", **LLAMA_SERVER)
@pytest.mark.parametrize(("prompt_tokens", "new_tokens"), [(300, 4), (8, 400)])
def test_llama_servers_own_cache_is_no_leak(monkeypatch, prompt_tokens, new_tokens):
    model = next(checkpoint("random:llama-tiny", "gguf", print).glob("*.gguf"))
    command = ["llama-server", "--model", str(model), "--ctx-size", "2048", "--threads", "1"]
    letters = {"grammar": "root ::= [a-z]+"}  # It refuses its own answer if that is no UTF-8.
    found = watched(monkeypatch, command, prompt_tokens=prompt_tokens, new_tokens=new_tokens, generate=letters)
    process = found.processes[0]
    assert (process.kept_bytes, process.kept_calls > 0, process.unit) == (0, True, "tokens")
