"""Reading one streamed answer: server-sent events, each a chunk of a chat or of a completion."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import httpx
from httpx_sse import EventSource

from pytest_llmperf.backends.chat_chunks import Piece, count_at, field_at, read_chunk, usage_in
from pytest_llmperf.records.errors import InvalidMeasurementError
from pytest_llmperf.records.limits import MAX_NEW_TOKENS

_LONGEST_EVENT = 16 * 2**20
# Errors that a parser of server-sent events would skip: llama-server's `error:` field, and plain JSON.
_UNFRAMED_ERROR = re.compile(rb'^error:(.+)|^\{.*"error".*', re.MULTILINE)


class ErrorEvent(Exception):
    """Its argument is the server's own text, which may repeat what it was sent."""


class Stream:
    def __init__(self, on_chunk: Callable[[], None]) -> None:
        self._pieces: list[Piece | None] = []
        self.prompt_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.prefill_s: float | None = None
        self.drafted = self.accepted = self.reasoned = 0
        self.is_reasoning_on_top = False
        self.model = self.build = ""
        self.likeliest: list[list[tuple[str, float]]] = []
        """The likeliest tokens of each step with their log-probabilities, if the request asked for them."""
        self._on_chunk = on_chunk
        self._generated: int | None = None
        self._finish_reason: object = None
        self._done = self._garbled = False
        self._event_bytes = 0

    @property
    def chunks(self) -> int:
        return len(self._pieces) - self._pieces.count(None)

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self._pieces if piece)

    def read(self, parts: Iterable[bytes]) -> None:
        """Ignores the content type that the server declared, since some servers get it wrong."""
        response = httpx.Response(200, headers={"Content-Type": "text/event-stream"}, content=self._stamped(parts))
        for event in EventSource(response).iter_sse():
            self._event_bytes = 0
            if event.event == "error":
                raise ErrorEvent(event.data)
            if event.data.strip() == "[DONE]":
                self._done = True
            elif event.data.strip():
                self._read_data(event.data)

    def _stamped(self, parts: Iterable[bytes]) -> Iterator[bytes]:
        """Chunks that arrive together are reported together, so that the time to parse them is no decode speed."""
        line = b""
        for part in chain(parts, [b"\n\n"]):  # The last event may lack its blank line.
            lines, _, line = (line + part).rpartition(b"\n")
            if error := _UNFRAMED_ERROR.search(lines):
                raise ErrorEvent((error[1] or error[0]).decode(errors="replace"))
            before = len(self._pieces)
            self._event_bytes += len(part)
            yield part.removeprefix(BOM_UTF8)
            for _ in range(len(self._pieces) - before):
                self._on_chunk()
            if self._event_bytes > _LONGEST_EVENT or len(self._pieces) > MAX_NEW_TOKENS:
                raise InvalidMeasurementError("bad_stream", "The server's answer does not end. Check base_url.")

    def complete(self, wanted: int, *, may_stop: bool = False) -> list[Piece | None]:
        """What each reported chunk held. Raises if the stream is broken, or has too few tokens."""
        # Ollama streams a model's thinking on /completions as chunks with no text. One alone may be a greeting.
        if self._pieces.count(None) > 1 and (self._generated or wanted) >= len(self._pieces):
            self._pieces = [piece or Piece(is_reasoning=True) for piece in self._pieces]
        if wanted == 1 and not self.chunks and self._finish_reason == "length":
            self._pieces.append(Piece())  # The one token had no text, like the tag that opens a model's reasoning.
            self._on_chunk()
        ended = self._done or self._finish_reason is not None
        if (ended and self._garbled) or not (ended or self.chunks):
            raise InvalidMeasurementError(
                "bad_stream",
                "The server's answer is not an OpenAI-compatible stream. Check base_url, and that streaming is on.",
            )
        if not ended:
            raise cut_off(self.chunks)
        # Without a usage report, only the reason to finish can vouch for chunks that hold several tokens.
        count = self._generated or (wanted if self._finish_reason == "length" else self.chunks)
        if not self.chunks:
            raise InvalidMeasurementError(
                "no_output",
                f"The server stopped after 0 of {wanted} tokens. Ask for a long answer, and check the server's "
                "context size.",
            )
        if count < wanted and not may_stop:
            raise InvalidMeasurementError(
                "short_output",
                f"The server stopped after {count} of {wanted} tokens. If a grammar or a tool call ends the answer, "
                'or the server does not honour ignore_eos, give new_tokens="natural". Otherwise check the server\'s '
                "context size.",
            )
        return self._pieces

    def tokens(self, wanted: int) -> int | None:
        """The number of generated tokens, reasoning included, or `None` if it is unknown."""
        return self._generated or (self.chunks if self.chunks == wanted else None)

    def _read_data(self, data: str) -> None:
        try:
            chunk = json.loads(data)
        except (ValueError, RecursionError):
            self._garbled = True
        else:
            self._read_chunk(chunk if isinstance(chunk, dict) else {})

    def _read_chunk(self, chunk: dict[str, Any]) -> None:
        choices = chunk.get("choices")
        choice = choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}
        if chunk.get("error") or chunk.get("object") == "error" or choice.get("finish_reason") in ("error", "abort"):
            raise ErrorEvent(json.dumps(chunk))
        pieces = read_chunk(chunk) if choice else ()
        self._pieces += pieces or [None] * (choice.get("text") == "" and not choice.get("finish_reason"))
        if isinstance(logprobs := choice.get("logprobs"), dict):
            self.likeliest += _likeliest(logprobs)
        self._finish_reason = choice.get("finish_reason") or self._finish_reason
        self.model = str(chunk.get("model") or self.model)[:200]
        self.build = str(chunk.get("system_fingerprint") or self.build)[:100]
        if chunk.get("usage") or chunk.get("timings"):
            self._read_usage(chunk)

    def _read_usage(self, chunk: dict[str, Any]) -> None:
        self.prompt_tokens, self.cached_tokens = usage_in(chunk, (self.prompt_tokens, self.cached_tokens))
        self.reasoned = count_at(chunk, "usage", "completion_tokens_details", "reasoning_tokens") or self.reasoned
        if completion := count_at(chunk, "usage", "completion_tokens"):
            # OpenAI's count of the completion includes the reasoning. Others have it only in the total.
            rest = (count_at(chunk, "usage", "total_tokens") or 0) - (self.prompt_tokens or 0) - completion
            self.is_reasoning_on_top = self.reasoned > completion or rest == self.reasoned > 0
            self._generated = completion + self.reasoned * self.is_reasoning_on_top
        if isinstance(prefill_ms := field_at(chunk, "timings", "prompt_ms"), int | float):
            self.prefill_s = prefill_ms / 1e3
        details = field_at(chunk, "usage", "completion_tokens_details")
        accepted, rejected = (count_at(details, f"{each}_prediction_tokens") or 0 for each in ("accepted", "rejected"))
        self.accepted = count_at(chunk, "timings", "draft_n_accepted") or accepted or self.accepted
        self.drafted = count_at(chunk, "timings", "draft_n") or accepted + rejected or self.drafted
        if (self._generated or 0) > MAX_NEW_TOKENS:
            raise InvalidMeasurementError("bad_stream", "The server's usage report is out of range. Check base_url.")


def cut_off(chunks: int) -> InvalidMeasurementError:
    return InvalidMeasurementError(
        "stream_cut", f"The stream was cut off after {chunks} chunks. Look in the logs of the server and of any proxy."
    )


def _likeliest(logprobs: dict[str, Any]) -> Iterator[list[tuple[str, float]]]:
    """A chat lists objects for each token, and a completion has a dict."""
    for step in logprobs.get("content") or logprobs.get("top_logprobs") or ():
        listed = field_at(step, "top_logprobs") if logprobs.get("content") else None
        pairs = (
            [(field_at(each, "token"), field_at(each, "logprob")) for each in listed]
            if isinstance(listed, list)
            else []
        )
        pairs += step.items() if isinstance(step, dict) and not logprobs.get("content") else ()
        if known := [(str(token), float(number)) for token, number in pairs if isinstance(number, int | float)]:
            yield sorted(known, key=lambda each: -each[1])
