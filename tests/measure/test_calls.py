import asyncio
import contextlib
import io
import os
import tempfile
import threading
import zipfile
from concurrent.futures import Future
from types import SimpleNamespace
from urllib.request import Request, urlopen

import httpx
import numpy as np
import pytest

from pytest_llmperf import InputError, InvalidMeasurementError
from pytest_llmperf.measure.callable_subject import CallableSubject
from pytest_llmperf.measure.deadline import Deadline
from pytest_llmperf.measure.kinds.prompt_set import PromptSetKind
from pytest_llmperf.measure.trials import TrialPlan
from pytest_llmperf.records.metrics import summarize
from support import injected, servers
from support.timing import take_turns, timed


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    injected.install(monkeypatch)


class Answer:
    """As pydantic's models, it iterates over its fields."""

    def __iter__(self):
        yield from [("a", 1), ("b", 2)]

    def model_dump(self):
        return dict(self)


def taking(seconds, value):
    return lambda: (injected.sleep(seconds), value)[1]


@pytest.mark.parametrize(
    "value", [None, "text", [1, 2], {"a": 1}, {1}, np.ones(3), Answer(), 7, httpx.Response(200, text="a")]
)
def test_a_finished_value_is_one_call(value):
    measurement = timed(CallableSubject(taking(0.25, value), {"items": 32, "audio_s": 5}))
    figures = summarize(measurement)
    assert measurement.kind == "call"
    assert (figures["latency_s"], figures["items_per_second"], figures["real_time_factor"]) == (0.25, 128, 0.05)
    assert figures["ttft_s"] is figures["tokens_per_second"] is None


def test_async_calls_share_one_loop_across_measurements():
    loops = set()

    async def call():
        loops.add(asyncio.get_running_loop())
        await asyncio.sleep(0)
        injected.sleep(0.1)
        return [0.5]

    assert [summarize(timed(CallableSubject(call, {})))["latency_s"] for _ in range(2)] == [0.1, 0.1]
    assert len(loops) == 1


def test_the_clock_stops_when_the_devices_have_finished(monkeypatch):
    queued = []
    monkeypatch.setattr(
        "pytest_llmperf.backends.pytorch.devices.synchronize", lambda: queued and injected.sleep(queued.pop())
    )
    assert summarize(timed(CallableSubject(lambda: queued.append(0.3), {})))["latency_s"] == 0.3


def test_a_jax_array_counts_once_it_is_computed():
    array = SimpleNamespace(block_until_ready=lambda: injected.sleep(0.25))
    assert summarize(timed(CallableSubject(lambda: array, {})))["latency_s"] == 0.25
    streamed = summarize(timed(CallableSubject(lambda: iter([array] * 3), {})))
    assert (streamed["ttft_s"], streamed["latency_s"]) == (0.25, 0.75)


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (contextlib.nullcontext(), "context manager.*yield from"),
        (Future(), r"\.result\(\)"),
        (("sources", iter("ab")), "holds an unfinished"),
        ({"job": Future()}, "holds an unfinished Future"),
    ],
)
def test_what_has_not_done_its_work_is_refused(value, advice):
    with pytest.raises(InputError, match=advice):
        timed(CallableSubject(lambda: value, {}))


def test_a_running_thread_is_refused():
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    with pytest.raises(InputError, match="may still be running"):
        timed(CallableSubject(lambda: (thread.start(), thread)[1], {}))
    done.set()


def test_a_response_must_be_read_and_be_no_error():
    with servers.scripted(lambda request: [request.get("status", 200), b"text"]) as server, httpx.Client() as client:
        with client.stream("POST", server.url, json={}) as unread, urlopen(Request(server.url, b"{}")) as opened:
            for response in (unread, opened):
                with pytest.raises(InputError, match="not read yet"):
                    timed(CallableSubject(taking(0.1, response), {}))
        with pytest.raises(InvalidMeasurementError, match="HTTP 503"):
            timed(CallableSubject(lambda: client.post(server.url, json={"status": 503}), {}))


def test_a_cached_call_is_invalid():
    waits = iter([0.5])
    with pytest.raises(InvalidMeasurementError, match="a cache answers"):
        timed(CallableSubject(lambda: injected.sleep(next(waits, 1e-5)), {}))


def test_a_stream_that_turns_into_a_value_on_the_way_is_invalid():
    answers = iter([injected.stream(), injected.stream()])
    with pytest.raises(InvalidMeasurementError, match="a finished value on others"):
        timed(CallableSubject(lambda: next(answers, "Sorry, that failed."), {}))


def set_of(function, texts):
    subjects = [CallableSubject(function, {}, text) for text in texts]
    return take_turns(PromptSetKind(subjects, 0, TrialPlan(Deadline(None))), 3 * len(texts))


@pytest.mark.parametrize("short_s", [0.0005, 0.005])
def test_a_long_prompt_among_short_ones_is_no_sign_of_a_cache(short_s):
    found = set_of(lambda text: injected.sleep(0.2 if text == "long" else short_s), ["long", "a", "b"])
    assert (found.notes, summarize(found)["latency_s"]) == ((), short_s)


def test_a_cache_that_answers_one_prompt_of_a_set_is_invalid():
    waits = iter([0.1])
    with pytest.raises(InvalidMeasurementError, match="a cache answers"):
        set_of(lambda text: injected.sleep(next(waits, 1e-5) if text == "a" else 0.1), ["long", "a", "b"])


def written(file):
    file.write(b"RIFF\nWAVE\n")
    return file


FILES = {
    "path": lambda path: contextlib.nullcontext(path),
    "written": lambda _: written(io.BytesIO()),
    "rewound": lambda _: io.BytesIO(b"a\nb\n"),
    "text": lambda _: io.StringIO("a\nb\n"),
    "on disk": lambda path: written(path.open("wb")),
    "named": lambda _: written(tempfile.NamedTemporaryFile()),  # noqa: SIM115
    "spooled": lambda _: written(tempfile.SpooledTemporaryFile()),  # noqa: SIM115
    "zip": lambda path: zipfile.ZipFile(path, "w"),
    "view": lambda _: memoryview(b"ab"),
}


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("hold", [lambda file: file, lambda file: (file, 16_000), lambda file: {"speech": file}])
def test_a_file_is_one_call_whether_open_or_closed(tmp_path, kind, hold):
    with FILES[kind](tmp_path / "speech") as file:
        found = [timed(CallableSubject(taking(0.25, hold(file)), {}))]
    found.append(timed(CallableSubject(taking(0.25, hold(file)), {})))
    assert [(each.kind, summarize(each)["latency_s"]) for each in found] == [("call", 0.25)] * 2


def test_a_pipe_is_a_stream_of_lines():
    with contextlib.ExitStack() as stack:

        def pipe():
            reading, writing = os.pipe()
            written(os.fdopen(writing, "wb")).close()
            return stack.enter_context(os.fdopen(reading, "rb"))

        found = timed(CallableSubject(pipe, {}))
    assert (found.kind, len(found.trials[0].waits_us)) == ("stream", 2)
