"""Requests to one server: what is sent, and what its answers mean."""

import json
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import PureWindowsPath
from typing import Any

import psutil

from pytest_llmperf.backends.engines.openai.connection import Connection, RejectedError
from pytest_llmperf.backends.engines.openai.prompts import Prompts
from pytest_llmperf.backends.engines.openai.reports import Report
from pytest_llmperf.backends.engines.openai.stream import ErrorEvent, Stream
from pytest_llmperf.backends.failure import Failure
from pytest_llmperf.backends.protocol import Reply, Request, Send
from pytest_llmperf.backends.words import WORDS
from pytest_llmperf.machine import process_trees
from pytest_llmperf.machine.startup import llmperf_audit
from pytest_llmperf.records.answers import LIKELIEST
from pytest_llmperf.records.errors import InputError, InvalidMeasurementError
from pytest_llmperf.records.measurement import Setup
from pytest_llmperf.records.model_spec import ModelSpec
from pytest_llmperf.records.samples import Memory
from pytest_llmperf.records.workload import Messages

PATHS = {"chat": "chat/completions", "completions": "completions"}
# No tokenizer makes fewer tokens than this for each word.
_LEAST_TOKENS_A_WORD = 0.6
# What a chat template puts before the tag is the same in every request, and is rightly cached.
_TEMPLATE_TOKENS = 64
_METRICS_S = 2.0
# Fields that one server needs and another refuses, each with what to send in its place.
_OPTIONAL_FIELDS = {
    "ignore_eos": None,
    "skip_special_tokens": None,
    "stream_options": None,
    "temperature": None,
    "max_tokens": "max_completion_tokens",
}


class ServerEngine:
    """`model` is the name that the server knows the model by."""

    warmup_tokens = 0
    tokenizer = None
    vocabulary_size = len(WORDS)

    def __init__(self, spec: ModelSpec, connection: Connection) -> None:
        self.model = spec.model
        self.context = spec.context
        self._connection = connection
        llmperf_audit.harmless_ports.add(str(connection.port))
        self._endpoint: str | None = spec.options.get("endpoint")
        self._report: Report | None = None
        self._text_endpoint = "completions"
        self._prompts = Prompts()
        self._refused: set[str] = set()
        self._settings: dict[str, str] = {}
        self._last = Stream(lambda: None)
        self._repeats = self._recomputes = False
        self._takes_logprobs = True

    @property
    def tag(self) -> str:
        return self._prompts.tag

    def tokenize(self, text: str | Messages) -> Sequence[int]:
        if self._endpoint == "completions" and not isinstance(text, str):
            raise InputError('The "completions" endpoint takes no messages. Give prompt=, or leave out "endpoint".')
        return self._prompts.encode(text)

    def reset(self) -> None:
        if not self._repeats:
            self._prompts.new_tag()

    def generate(self, request: Request, on_step: Callable[[Sequence[int]], None]) -> Reply:
        ids = request.only_prompt("openai")
        stream, endpoint = self._send(request, request.chat or self._prompts.decode(ids), on_step)
        # A server may give the path of its file as the model, and a path is no part of a baseline.
        told = {"endpoint": endpoint, "served_model": PureWindowsPath(stream.model).name, "build": stream.build}
        self._settings = {name: value for name, value in told.items() if value}
        self._last = stream
        return self._reply(stream, request)

    def ask(self, prompt: str, new_tokens: int) -> tuple[str, Sequence[Sequence[tuple[str, float]]]]:
        """Uses the endpoint that was timed, and asks for log-probabilities until the server refuses them."""
        is_chat = self._settings.get("endpoint") == "chat"
        asked: str | Messages = [{"role": "user", "content": prompt}] if is_chat else prompt
        wanted = {"logprobs": True, "top_logprobs": LIKELIEST} if is_chat else {"logprobs": LIKELIEST}
        if self._takes_logprobs:
            try:
                stream = self._send(Request((), new_tokens, wanted, may_stop=True), asked, lambda _: None)[0]
                return stream.text, stream.likeliest
            except InvalidMeasurementError:
                self._takes_logprobs = False
        return self._send(Request((), new_tokens, {}, may_stop=True), asked, lambda _: None)[0].text, ()

    @contextmanager
    def sparing_its_cache(self, generate: Callable[[], object]) -> Iterator[None]:
        """A server that caches prompts gets the same prompt each time, so that its cache does not look like a leak."""
        self._repeats = True
        try:
            generate()
            generate()
            self._repeats = bool(self._last.cached_tokens)
            # Only llama-server reports a prefill time. It can be told to compute the prompt again, so that a leak in
            # the prefill still shows.
            self._recomputes = self._repeats and self._last.prefill_s is not None
            yield
        finally:
            self._repeats = self._recomputes = False

    @asynccontextmanager
    async def many_at_once(self) -> AsyncIterator[Send]:
        async def send(request: Request, on_part: Callable[[bytes], None]) -> Failure | None:
            prompt = request.chat or self._prompts.decode_anew(
                request.only_prompt("openai"), request.cached_tokens or 0
            )
            endpoint = self._endpoint_for(prompt)
            body = json.dumps(self._body(request, prompt, endpoint, self._refused)).encode()
            return await post(PATHS[endpoint], body, on_part)

        async with self._connection.many_at_once() as post:
            yield send

    def read(self, request: Request, parts: Iterable[bytes], on_step: Callable[[], None]) -> Reply:
        stream = Stream(on_step)
        try:
            stream.read(parts)
        except ErrorEvent:
            raise InvalidMeasurementError("server_error", "The server sent an error.") from None
        return self._reply(stream, request)

    def begin_report(self) -> None:
        self._report = Report(lambda: (self._connection.get("/metrics", _METRICS_S) or (0, ""))[1], self.model)

    def end_report(self) -> dict[str, float]:
        report, self._report = self._report, None
        return report.finish() if report else {}

    def processes(self) -> list[psutil.Process]:
        tree = process_trees.on_port(self._connection.port) if self._connection.is_local else []
        return [each for each in tree if each.pid != os.getpid()]

    def loaded(self) -> process_trees.ServerFiles | None:
        """The old and the new side share a server that we did not start, so its files are not recorded."""
        return None

    def require_alive(self) -> None:
        """We do not own the server's process, so only a failed request shows that it has died."""

    def peak_memory(self, generate: Callable[[], object]) -> Memory | None:
        """The API reports no memory."""
        return None

    def describe(self) -> Setup:
        return Setup("openai", self._settings, server="local" if self._connection.is_local else "remote")

    def close(self) -> None:
        self._connection.close()

    def _send(
        self, request: Request, prompt: str | Messages, on_step: Callable[[Sequence[int]], None]
    ) -> tuple[Stream, str]:
        """Retries without a field or an endpoint that the server refuses. Only the untimed first call needs that."""
        endpoint, refused = self._endpoint_for(prompt), set(self._refused)
        while True:
            stream, body = Stream(lambda: on_step(())), self._body(request, prompt, endpoint, refused)
            try:
                self._connection.post(PATHS[endpoint], body, stream, self._prompts.tag)
            except RejectedError as error:
                named = {name for name in _OPTIONAL_FIELDS if name in body and name in error.text}
                if error.status in (404, 405) and endpoint == "completions" and self._endpoint is None:
                    endpoint = "chat"
                elif error.status in (400, 422) and named - refused - request.sampling.keys():
                    refused |= named
                else:
                    raise error.invalid from None
            else:
                self._refused = refused
                self._text_endpoint = endpoint if isinstance(prompt, str) else self._text_endpoint
                return stream, endpoint

    def _endpoint_for(self, prompt: str | Messages) -> str:
        return (self._endpoint or self._text_endpoint) if isinstance(prompt, str) else "chat"

    def _reply(self, stream: Stream, request: Request) -> Reply:
        pieces = stream.complete(request.new_tokens, may_stop=request.may_stop)
        self._require_whole_prompt(stream, request.only_prompt("openai"), request)
        if self._report and not (request.cached_tokens == 0 and request.new_tokens == 1):  # That one warms a prefix.
            self._report.note(stream)
        tokens, edition = stream.tokens(request.new_tokens), 3 if stream.is_reasoning_on_top else 1
        return Reply(stream.cached_tokens, stream.prompt_tokens, True, tokens, pieces, stream.reasoned, edition)

    def _body(self, request: Request, prompt: str | Messages, endpoint: str, refused: set[str]) -> dict[str, Any]:
        seed, sampling = request.sampler()
        ours = {"max_tokens": request.new_tokens, "stream_options": {"include_usage": True}}
        # Past the end of text vLLM often makes only special tokens, and would stream them as empty chunks.
        ours |= {} if request.may_stop else {"ignore_eos": True, "skip_special_tokens": False}
        ours |= {"temperature": 0} if seed is None else {"seed": seed}
        ours |= {"cache_prompt": False} if self._recomputes else {}
        if endpoint != "chat":
            # Only the chat endpoint knows max_completion_tokens. Elsewhere vLLM would ignore it, and vLLM's error for a
            # full context names both fields.
            refused = refused - {"max_tokens"}
        renamed = {_OPTIONAL_FIELDS[name] if name in refused else name: value for name, value in ours.items()}
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return {
            "model": self.model,
            **({"messages": messages} if endpoint == "chat" else {"prompt": prompt}),
            **{name: value for name, value in renamed.items() if name},
            **sampling,
            "stream": True,
        }

    def _require_whole_prompt(self, stream: Stream, ids: Sequence[int], request: Request) -> None:
        read, cached, words = stream.prompt_tokens, stream.cached_tokens or 0, self._prompts.count_words(ids)
        if read and read < _LEAST_TOKENS_A_WORD * words:
            raise InvalidMeasurementError(
                "prompt_truncated",
                f"The server read only {read:,} tokens of a prompt of {words:,} words. Raise its context size "
                "(--ctx-size, --max-model-len or OLLAMA_CONTEXT_LENGTH), or shorten the prompt.",
            )
        if not (request.cached_tokens or self._repeats) and cached > _TEMPLATE_TOKENS + max((read or 0) - len(ids), 0):
            raise InvalidMeasurementError(
                "cache_hit",
                f"The server took {cached:,} prompt tokens from a cache, although each prompt starts with new random "
                "words. Turn off the reuse of partial prompts, such as --cache-reuse, or declare cached_tokens=.",
            )
