"""Real sockets and a clock that only the server moves, each time the client has taken what was sent."""

import json
import threading
from contextlib import ExitStack

import pytest

from pytest_llmperf.backends import InputError, InvalidMeasurementError, ModelSpec
from pytest_llmperf.backends.engines import openai
from pytest_llmperf.backends.engines.openai.stream import Stream
from pytest_llmperf.measure.model_subject import ModelSubject
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.metrics import summarize
from pytest_llmperf.records.workload import Workload
from support import injected
from support.servers import CUT, DONE, HANG_UP, chunk, refusing, scripted, usage
from support.timing import timed

KEY = "sk-very-secret-0123456789"
END = [chunk("length"), usage(64), DONE]


@pytest.fixture
def serve(monkeypatch):
    """Floats in a script are waits."""
    injected.install(monkeypatch)
    taken, read = threading.Condition(), Stream.read
    unread = []

    def told(parts):
        for part in parts:
            try:
                yield part
            finally:
                with taken:
                    unread[:] = unread[part.count(b"data:") :]
                    taken.notify_all()

    def paced(items):
        for item in items:
            if isinstance(item, float):
                with taken:
                    taken.wait_for(lambda: not unread, 5)
                injected.sleep(item)
            else:
                unread.extend([item] if isinstance(item, dict) else [])
                yield item

    monkeypatch.setattr(Stream, "read", lambda stream, parts: read(stream, told(parts)))
    with ExitStack() as stack:
        yield lambda script: stack.enter_context(
            scripted(lambda request: paced(script(request) if callable(script) else script))
        )


def measure(url, timeout_s=30, options=None, **workload):
    engine = openai.load(ModelSpec("m", "openai", options={"base_url": url, **(options or {})}))
    subject = ModelSubject("m", engine, Workload.from_keywords(workload))
    try:
        (process,) = timed(subject, 2, timeout_s, warmup=0, same_answers=False).processes
    finally:
        engine.close()
    return process, summarize(Measurement(id="served", processes=(process,)))


def tokens(count, wait=0.01, **delta):
    return [item for _ in range(count) for item in (chunk(**delta or {"content": "x"}), wait)]


def test_a_request_that_crosses_the_close_of_its_connection_is_sent_again(serve):
    server = serve(lambda _: [0.2, *tokens(64), *END] if len(server.requests) % 2 else [HANG_UP])
    assert measure(server.url)[1]["ttft_s"] == pytest.approx(0.2)
    assert len(server.requests) == 5


def test_role_only_chunk_is_no_token(serve):
    process, figures = measure(serve([chunk(role="assistant", content=""), 0.2, *tokens(64), *END]).url)
    assert (figures["ttft_s"], figures["tokens_per_second"]) == pytest.approx((0.2, 100))
    assert (process.prompt_tokens, process.unit, process.output, process.unseen) == (516, "tokens", None, ())


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_reasoning_counts(serve, field):
    details = {"completion_tokens_details": {"reasoning_tokens": 20}}
    script = [200, 0.1, *tokens(20, **{field: "hm"}), *tokens(44), chunk("length"), usage(64, **details), DONE]
    process, figures = measure(serve(script).url)
    assert (figures["ttft_s"], figures["tokens_per_second"]) == pytest.approx((0.1, 100))
    assert len(process.trials[0].waits_us) == 64


@pytest.mark.parametrize(("report", "unit"), [([usage(5)], "tokens"), ([], "chunks")])
def test_a_natural_answer_ends_where_the_server_stops(serve, report, unit):
    server = serve([200, 0.1, *tokens(5), chunk("stop"), *report, DONE])
    process, figures = measure(server.url, new_tokens="natural", generate={"max_tokens": 300})
    assert (len(process.trials[0].waits_us), process.unit, figures["latency_s"]) == (5, unit, pytest.approx(0.14))
    assert {(request["max_tokens"], "ignore_eos" in request) for request in server.requests} == {(300, False)}


def test_hidden_reasoning_is_not_spread_over_the_text(serve):
    end = usage(64, completion_tokens_details={"reasoning_tokens": 20})
    assert measure(serve([*tokens(44), chunk("length"), end, DONE]).url)[1]["tokens_per_second"] == pytest.approx(100)


@pytest.mark.parametrize(("end", "unit", "speed"), [(END, "tokens", 100), ([chunk("length"), DONE], "chunks", 25)])
def test_four_tokens_a_chunk(serve, end, unit, speed):
    process, figures = measure(serve([*tokens(16, wait=0.04), *end]).url)
    assert (process.unit, figures["tokens_per_second"]) == (unit, pytest.approx(speed))


@pytest.mark.parametrize("wire_s", [0.0, 1e-4])
def test_burst_has_no_decode_speed(serve, wire_s):
    _, figures = measure(serve([200, 1.0, *tokens(64, wait=wire_s), *END]).url)
    assert (figures["ttft_s"], figures["tokens_per_second"]) == (pytest.approx(1), None)


def test_burst_that_is_read_in_parts_has_none_either(serve):
    script = [200, 0.2, *tokens(30, wait=1e-5), 0.02, *tokens(34, wait=1e-5), *END]
    process, figures = measure(serve(script).url)
    assert (figures["tokens_per_second"], process.counted_so_since) == (None, 2)


def test_tokens_go_to_chunks_by_their_text(serve):
    call = chunk(tool_calls=[{"index": 0, "function": {"name": "save", "arguments": " word" * 24}}])
    script = [200, 0.1, *tokens(8, content=" word"), 0.23, call, chunk("length"), usage(32), DONE]
    trial = measure(serve(script).url, new_tokens=32)[0].trials[0]
    assert (trial.waits_us, trial.chunks) == ((100_000, *[10_000] * 7, 240_000, *[0] * 23), 9)


def test_a_first_chunk_of_one_token_is_not_given_the_others_share(serve):
    script = [200, 0.1, *tokens(1, 0.09, content=" a"), *tokens(7, 0.09, content=" a" * 9), *END]
    assert measure(serve(script).url)[1]["tokens_per_second"] == pytest.approx(100)


@pytest.mark.parametrize(("thinking", "answer_s"), [(48, pytest.approx(0.68)), (64, None)])
def test_ollamas_thinking_on_completions_counts(serve, thinking, answer_s):
    texts = [""] * thinking + ["x"] * (64 - thinking)
    script = [200, 0.2, *(item for text in texts for item in ({"choices": [{"text": text}]}, 0.01)), *END]
    process, figures = measure(serve(script).url, prompt="hi")
    assert (figures["ttft_s"], figures["tokens_per_second"]) == pytest.approx((0.2, 100))
    assert (figures["answer_s"], process.counted_so_since) == (answer_s, 2)


def test_an_empty_completion_that_only_greets_is_no_token(serve):
    script = [{"choices": [{"text": ""}]}, 0.2, *tokens(16, wait=0.04), *END]
    assert measure(serve(script).url)[1]["ttft_s"] == pytest.approx(0.2)


def test_events_are_read_however_they_are_framed(serve):
    text = json.dumps({"choices": [{"text": "é", "finish_reason": None}]}, ensure_ascii=False).encode()
    odd = [
        b": keep-alive\r\n\r\n",
        b"data:" + text[:24],
        text[24:] + b"\r\n\r\n",
        b'data: {"choices":\ndata: [{"text": "x"}]}\n\n',
    ]
    process, _ = measure(serve([*odd, b"data: [DONE]"]).url, new_tokens=2)
    assert (len(process.trials[0].waits_us), process.unit) == (2, "tokens")


@pytest.mark.parametrize(
    ("script", "reason", "words"),
    [
        ([*tokens(10), chunk("stop"), usage(10), DONE], "short_output", "after 10 of 64"),
        ([*tokens(10), chunk("stop"), DONE], "short_output", "after 10 of 64"),
        ([*tokens(10), chunk("length"), usage(10), DONE], "short_output", "after 10 of 64"),
        ([chunk("length"), usage(64), DONE], "no_output", "after 0 of 64"),
        ([*tokens(3), {"error": {"message": "KV cache is full"}}, DONE], "server_error", "KV cache is full"),
        ([b'event: error\ndata: {"message": "overloaded"}\n\n'], "server_error", "overloaded"),
        ([b'error: {"code": 500, "message": "no slot"}\n\n'], "server_error", "no slot"),
        ([*tokens(3), b"err", 0.0, b'or: {"message": "no slot"}'], "server_error", "no slot"),
        ([*tokens(64), b"data: <html>\n\n", *END], "bad_stream", "not an OpenAI-compatible stream"),
        ([b'{"error": "bad model"}'], "server_error", "bad model"),
        ([*tokens(10), CUT], "stream_cut", "after 10 chunks"),
        ([HANG_UP], "stream_cut", "after 0 chunks"),
        (tokens(64), "stream_cut", "after 64 chunks"),
        ([*tokens(10), b'data: {"choices": [{"de'], "stream_cut", "after 10 chunks"),
        ([b'{"choices": [{"message": {"content": "all at once"}}]}'], "bad_stream", "streaming is on"),
        ([*tokens(64), chunk("length"), usage(64, prompt=128), DONE], "prompt_truncated", "only 128 tokens"),
        ([*tokens(64), usage(64, prompt_tokens_details={"cached_tokens": 500}), DONE], "cache_hit", "took 500"),
        ([401, b"no"], "unauthorized", "HTTP 401.*api_key_env"),
        ([429, b"slow down"], "rate_limited", "HTTP 429"),
        ([404, b'{"error": {"message": "no such model"}}'], "server_error", "HTTP 404: no such model"),
        ([503, b"<h1>Loading</h1>"], "server_error", "HTTP 503"),
    ],
)
def test_what_would_give_a_wrong_figure_is_invalid(serve, script, reason, words):
    with pytest.raises(InvalidMeasurementError, match=words) as raised:
        measure(serve(script).url)
    assert raised.value.reason == reason


def test_refused_connection_is_invalid():
    with (
        refusing() as url,
        pytest.raises(InvalidMeasurementError, match=f"No connection to {url.removesuffix('/v1')} "),
    ):
        measure(url)


def test_server_that_never_answers_times_out():
    over = threading.Event()
    with scripted(lambda _: [over.wait() and 500]) as server:
        with pytest.raises(InvalidMeasurementError, match=r"sent no token.*timed out after 0\.2 s") as raised:
            measure(server.url, timeout_s=0.2)
        over.set()
    assert raised.value.reason == "server_timeout"


@pytest.mark.parametrize("odd_one", [1, 2, 3])
def test_a_tag_that_takes_a_token_more_does_not_change_the_prompts_length(serve, odd_one):
    server = serve(lambda _: [*tokens(64), chunk("length"), usage(64, 516 + (len(server.requests) == odd_one)), DONE])
    assert measure(server.url)[0].prompt_tokens == 516


def test_each_prompt_starts_with_a_new_tag(serve):
    server = serve([*tokens(4), chunk("length"), DONE])
    chat = [
        {"role": "system", "content": "Be brief.\n\n  好"},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    measure(server.url, prompt="What is é?", new_tokens=4)
    measure(server.url, messages=chat, new_tokens=4, generate={"temperature": 0.5})
    texts, chats = server.requests[:3], server.requests[3:]
    assert [each["path"] for each in server.requests] == ["/v1/completions"] * 3 + ["/v1/chat/completions"] * 3
    assert [each["prompt"].split(" ", 4)[4] for each in texts] == ["What is é?"] * 3
    assert texts[0]["prompt"].split()[0] != texts[1]["prompt"].split()[0]
    for each in chats:
        first, second = each["messages"]
        assert [{**first, "content": first["content"].split(" ", 4)[4]}, second] == chat
    assert len({each["messages"][0]["content"] for each in chats}) == 3
    assert (texts[0]["temperature"], chats[0]["temperature"], chats[0]["seed"]) == (0, 0.5, 0)
    assert "Authorization" not in texts[0]["headers"]


def test_cached_prefix_is_sent_first_under_the_same_tag(serve):
    server = serve([*tokens(4), chunk("length"), DONE])
    measure(server.url, prompt_tokens=100, cached_tokens=80, new_tokens=4)
    prompts = [each["prompt"] for each in server.requests]
    assert [len(each.split()) for each in prompts] == [84, 104] * 3
    assert [whole.startswith(prompts[2]) for whole in prompts[1::2]] == [False, True, False]


def test_strict_chat_only_server_is_adapted_to(serve):
    def strict(request):
        if "chat" not in request["path"]:
            return [404]
        for name in {"ignore_eos", "skip_special_tokens", "max_tokens"} & request.keys():
            return [400, json.dumps({"error": {"message": f"Unsupported parameter: '{name}'"}}).encode()]
        return [*tokens(request["max_completion_tokens"]), *END]

    server = serve(strict)
    assert measure(server.url)[1]["tokens_per_second"] == pytest.approx(100)
    assert len(server.requests) == 4 + 3


def test_special_tokens_past_the_end_of_text_are_timed(serve):
    def vllm(request):
        end_of_text = "" if request.get("skip_special_tokens", True) else "</s>"
        return [*tokens(8), *tokens(56, content=end_of_text), *END]

    assert measure(serve(vllm).url)[1]["tokens_per_second"] == pytest.approx(100)


def test_full_context_is_not_taken_for_a_refusal_of_max_tokens(serve):
    def vllm(request):
        count = request.get("max_tokens", 16)
        error = {"error": {"message": "'max_tokens' or 'max_completion_tokens' is too large"}}
        return [400, json.dumps(error).encode()] if count > 16 else [*tokens(count), chunk("length"), usage(count)]

    with pytest.raises(InvalidMeasurementError, match="is too large"):
        measure(serve(vllm).url)


def test_prefix_can_be_warmed_although_the_first_token_has_no_text(serve):
    def reasoner(request):
        count = request["max_tokens"]
        return [chunk(role="assistant"), *tokens(count - 1, reasoning="hm"), chunk("length"), usage(count), DONE]

    process, _ = measure(serve(reasoner).url, cached_tokens=400)
    assert len(process.trials[0].waits_us) == 64


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "no default address"),
        ({"base_url": "127.0.0.1:1"}, "not an HTTP address"),
        ({"base_url": f"http://me:{KEY}@127.0.0.1:1"}, "must not hold a password"),
        ({"base_url": "http://127.0.0.1:1", "api_key": KEY}, "api_key_env"),
        ({"base_url": "http://127.0.0.1:1", "api_key_env": KEY}, "is not set"),
        ({"base_url": "http://127.0.0.1:1", "api_key_env": "NO_SUCH_KEY"}, "NO_SUCH_KEY"),
        ({"base_url": "http://127.0.0.1:1", "endpoint": "chats"}, "Did you mean 'chat'"),
        ({"base_ulr": "http://127.0.0.1:1"}, "Did you mean 'base_url'"),
    ],
)
def test_bad_options_are_refused_before_anything_is_sent(options, words):
    with pytest.raises(InputError, match=words) as raised:
        openai.load(ModelSpec("m", "openai", options=options))
    assert KEY not in str(raised.value)


def test_key_and_prompt_appear_in_no_file_report_or_traceback(project):
    over = threading.Event()

    def script(request):
        echo = json.dumps({"error": {"message": f"{request['headers']['Authorization']} sent {request['prompt']}"}})
        if request["model"] == "hangs":
            over.wait()
        return {
            "fine": [*[chunk(content="x")] * 4, chunk("length"), DONE],
            "denied": [401, echo.encode()],
            "broken": [500, echo.encode()],
            "event": [f"data: {echo}\n\n".encode()],
        }.get(request["model"], [chunk(content="x"), CUT])

    project.write("""
        @pytest.mark.parametrize("name", ["fine", "denied", "broken", "event", "cut", "hangs"])
        def test_server(llmperf, llmperf_models, name):
            options = {"base_url": os.environ["URL"], "api_key_env": "MY_KEY"}
            model = llmperf_models.load(name, backend="openai", options=options)
            llmperf.measure(model, prompt="PRIVATE".lower(), new_tokens=4)
    """)
    flags = ["--showlocals", "--full-trace", "--junitxml=junit.xml", "--log-level=DEBUG", "--llmperf-timeout=2"]
    with scripted(script) as server:
        result = project.update(*flags, processes=1, URL=server.url, MY_KEY=f"{KEY}\n")
        over.set()
    assert project.verdicts == ["new"] + ["invalid"] * 5
    assert server.requests[0]["headers"]["Authorization"] == f"Bearer {KEY}"
    files = {path: path.read_bytes() for path in project.path.rglob("*") if path.is_file()}
    assert KEY not in str(result.stdout)
    assert [path for path, content in files.items() if KEY.encode() in content] == []
    assert [path for path, content in files.items() if b"private" in content and path.suffix == ".json"] == []
    assert "base_url" not in str(project.baselines())


def test_remote_server_needs_a_machine_name(project):
    project.write("""
        @pytest.mark.llmperf(model="m", backend="openai", options={"base_url": os.environ["URL"]})
        def test_server(llmperf, monkeypatch):
            monkeypatch.setattr("pytest_llmperf.backends.engines.openai.connection._is_loopback", lambda host: False)
            llmperf.measure()
    """)
    with refusing() as url:
        project.check(URL=url).stdout.fnmatch_lines(["*Name that machine with --llmperf-machine=NAME*"])
