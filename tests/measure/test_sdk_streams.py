"""The real SDKs on a transport that moves the injected clock: 20 tokens from 200 ms on, at 100 a second."""

import json

import pytest

from pytest_llmperf.measure.callable_subject import CallableSubject
from pytest_llmperf.records.metrics import summarize
from support import injected
from support.injected import sleep
from support.timing import timed

pytestmark = pytest.mark.slow
CHAT = [{"role": "user", "content": "hi"}]
NOWHERE = "http://server.invalid"


def paced(first, token, last, frame):
    """The first five tokens are reasoning."""
    yield from map(frame, first)
    for number in range(20):
        sleep(0.01 if number else 0.2)
        yield from map(frame, token(number))
    sleep(0.005)
    yield from map(frame, last)


def event(data):
    return f"{f'event: {name}' if (name := data.get('type')) else ':'}\ndata: {json.dumps(data)}\n\n".encode()


def from_openai():
    def chunk(finish=None, **delta):
        choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
        return [{"id": "a", "object": "chat.completion.chunk", "created": 0, "model": "m", "choices": choices}]

    return paced(chunk(role="assistant", content=""), lambda _: chunk(content=" word"), chunk("stop"), event)


def from_anthropic():
    def start(index, **block):
        return {"type": "content_block_start", "index": index, "content_block": block}

    def delta(index, **fields):
        return {"type": "content_block_delta", "index": index, "delta": fields}

    def token(number):
        if number < 5:
            return [delta(0, type="thinking_delta", thinking=" hm")]
        turn = [delta(0, type="signature_delta", signature="abc"), {"type": "content_block_stop", "index": 0}]
        return [
            *([*turn, start(1, type="text", text="")] if number == 5 else []),
            delta(1, type="text_delta", text=" a"),
        ]

    usage = {"input_tokens": 1, "output_tokens": 20}
    message = {"id": "a", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
    first = [{"type": "message_start", "message": message}, start(0, type="thinking", thinking="", signature="")]
    stop = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage}
    return paced(first, token, [{"type": "content_block_stop", "index": 1}, stop, {"type": "message_stop"}], event)


def from_ollama():
    def line(done=False, **message):
        return [{"model": "m", "message": {"role": "assistant", "content": "", **message}, "done": done}]

    def token(number):
        return line(thinking=" hm") if number < 5 else line(content=" a")

    return paced([], token, line(done=True), lambda data: f"{json.dumps(data)}\n".encode())


def transport(client_class, answer):
    """Of whichever HTTP library the SDK is built on."""
    http = __import__(
        next(
            each.__module__ for each in client_class.__mro__ if each.__name__ == "Client" and "http" in each.__module__
        )
    )
    return http.MockTransport(
        lambda _: http.Response(200, headers={"Content-Type": "text/event-stream"}, content=answer())
    )


def client_of(sdk, answer):
    return sdk.DefaultHttpxClient(transport=transport(sdk.DefaultHttpxClient, answer), trust_env=False)


def entered(manager):
    with manager as events:
        yield from events


@pytest.fixture(scope="module")
def ways():
    import anthropic
    import httpx
    import ollama
    import openai
    from langchain_core.output_parsers import StrOutputParser
    from langchain_openai import ChatOpenAI

    to_openai = {"api_key": "none", "base_url": NOWHERE, "http_client": client_of(openai, from_openai)}
    chat, llm = openai.OpenAI(**to_openai).chat.completions, ChatOpenAI(model="m", **to_openai)
    claude = anthropic.Anthropic(api_key="none", base_url=NOWHERE, http_client=client_of(anthropic, from_anthropic))
    local = ollama.Client(NOWHERE, transport=transport(httpx.Client, from_ollama), trust_env=False)
    asked = {"model": "m", "messages": CHAT}
    return {
        "openai": lambda: chat.create(**asked, stream=True),
        "openai's helper": lambda: entered(chat.stream(**asked)),
        "its deltas alone": lambda: (
            each for each in entered(chat.stream(**asked)) if each.type == "content.delta" and each.delta
        ),
        "content by hand": lambda: (each.choices[0].delta.content for each in chat.create(**asked, stream=True)),
        "langchain": lambda: llm.stream("hi"),
        "langchain's parser": lambda: (llm | StrOutputParser()).stream("hi"),
        "anthropic": lambda: claude.messages.create(**asked, max_tokens=20, stream=True),
        "anthropic's helper": lambda: entered(claude.messages.stream(**asked, max_tokens=20)),
        "ollama": lambda: local.chat(**asked, stream=True),
    }


@pytest.mark.parametrize(
    ("way", "answer_s"),
    [
        *((way, 0.2) for way in ("openai", "openai's helper", "content by hand", "langchain", "langchain's parser")),
        *((way, 0.25) for way in ("anthropic", "anthropic's helper", "ollama")),
        ("its deltas alone", None),
    ],
)
def test_each_way_of_streaming_gives_the_true_figures(ways, way, answer_s, monkeypatch):
    injected.install(monkeypatch)
    measurement = timed(CallableSubject(ways[way], {}), trials=1, warmup=0)
    figures = summarize(measurement)
    assert len(measurement.trials[0].waits_us) == 20
    assert [figures[name] for name in ("ttft_s", "tokens_per_second", "call_s")] == pytest.approx([0.2, 100, 0.395])
    assert figures["answer_s"] == answer_s
