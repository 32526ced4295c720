"""What a chunk of a chat stream holds: answer, reasoning, or only bookkeeping such as a role or a usage report."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

_ANSWER_FIELDS = ("content", "text", "response", "refusal", "tool_calls", "function_call", "tool_call_chunks")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_INNER_FIELDS = ("text", "thinking", "reasoning", "partial_json", "function", "name", "arguments", "args", "delta")
_EVENT_PREFIXES = ("response.", "message_", "content_block_")
_REPEATS = ("text", "thinking", "input_json", "citation", "signature")
_REPEAT_PREFIXES = ("content.", "refusal.", "tool_calls.", "logprobs.")
_OPENS, _CLOSES = "<think>", "</think>"
# Where OpenAI's chats, OpenAI's responses and LangChain report these counts. `timings` is llama-server's own field.
_PROMPT_TOKENS = (("usage", "prompt_tokens"), ("usage", "input_tokens"), ("usage_metadata", "input_tokens"))
_CACHED_TOKENS = (
    ("timings", "cache_n"),
    ("usage", "prompt_tokens_details", "cached_tokens"),
    ("usage", "input_tokens_details", "cached_tokens"),
    ("usage_metadata", "input_token_details", "cache_read"),
)

Usage = tuple[int | None, int | None]
"""The tokens of the prompt, and how many of them came from a cache."""


class Piece(NamedTuple):
    """Output that came at one moment."""

    text: str = ""
    is_reasoning: bool = False


def read_chunk(item: object) -> Sequence[Piece] | None:
    """One piece, or none for bookkeeping. `None` if this is no known kind of chunk."""
    choices = _field(item, "choices")
    if isinstance(choices, list):  # OpenAI's chat and completions, which most servers and llama-cpp copy.
        return _output_in(*choices, *(_field(choice, "delta") for choice in choices))
    if isinstance(_field(item, "done"), bool):  # Ollama.
        return _output_in(item, _field(item, "message"))
    kind = _field(item, "type")
    if not isinstance(kind, str):
        return None
    if kind == "chunk":
        return read_chunk(_field(item, "chunk"))
    if kind == "AIMessageChunk":  # LangChain.
        return _output_in(item, _field(item, "additional_kwargs"))
    # Typed events, as in OpenAI's Responses and Anthropic's Messages. There, message_delta is the stop reason.
    if kind == "ping" or kind.startswith(_EVENT_PREFIXES):
        delta = _field(item, "delta")
        if not kind.endswith((".delta", "block_delta")) or _field(delta, "type") == "signature_delta":
            return ()
        return (Piece(_text(delta), "reasoning" in kind or _field(delta, "type") == "thinking_delta"),)
    return None


def usage_in(item: object, so_far: Usage) -> Usage:
    """`so_far`, updated with the counts that a chunk or a finished reply reports."""
    item = _field(item, "response") if _field(item, "type") == "response.completed" else item
    read, cached = (
        next((found for path in paths if (found := count_at(item, *path)) is not None), None)
        for paths in (_PROMPT_TOKENS, _CACHED_TOKENS)
    )
    return read or so_far[0], so_far[1] if cached is None else cached


def field_at(item: object, *path: str) -> object:
    """A nested key or attribute, or `None` if a step of the path is missing."""
    return reduce(_field, path, item)


def count_at(item: object, *path: str) -> int | None:
    """As `field_at`, but `None` unless the field is a count that a file can store."""
    found = field_at(item, *path)
    return found if type(found) is int and 0 <= found < 2**62 else None


def text_of_a_reply(value: object) -> str:
    """The text of a finished value: a string, token ids, a message, or a completion that holds a message."""
    if isinstance(value, list | tuple):
        return text_of_a_reply(value[-1]) if value and _field(value[-1], "role") else " ".join(map(str, value))
    choice = next(iter(_field(value, "choices") or ()), None)
    found = _output_in(value, _field(value, "message"), choice, _field(choice, "message"))
    return value if isinstance(value, str) else "".join(piece.text for piece in found if not piece.is_reasoning)


def is_repeat(item: object) -> bool:
    """The stream helpers of OpenAI's and Anthropic's SDKs follow a chunk with events that say the same again."""
    kind = _field(item, "type")
    return isinstance(kind, str) and (kind in _REPEATS or kind.startswith(_REPEAT_PREFIXES))


def was_counted_in_first_edition(item: object) -> bool:
    """Whether edition 1 of `COUNTING` took this chunk for a token, so that its baselines count differently."""
    return bool(_field(item, "type") == "chunk" or _field(_field(item, "delta"), "type") == "signature_delta")


class Reasoning:
    """Counts the pieces that are reasoning, by their field or between tags. It keeps only enough text to find a tag."""

    def __init__(self) -> None:
        self.pieces = self._marked = 0
        self._start = self._end = ""
        self._is_closed = False
        self._answer_at: int | None = None

    @property
    def count(self) -> int:
        if self._answer_at is not None:
            return self._answer_at
        return self.pieces if self._is_closed or self._start == _OPENS else self._marked

    def read(self, piece: Piece) -> None:
        if piece.is_reasoning and self._marked == self.pieces:
            self._marked += 1
        elif self._answer_at is None:
            text = piece.text
            if not self._is_closed:  # A chat template may have opened it in the prompt.
                self._start = (self._start + text).lstrip()[: len(_OPENS)]
                before, closed, text = (self._end + text).partition(_CLOSES)
                self._end, self._is_closed = before[-len(_CLOSES) :], bool(closed)
            if text.strip():
                self._answer_at = self.pieces
        self.pieces += 1


def before_the_answer(pieces: Sequence[Piece]) -> int:
    reasoning = Reasoning()
    for piece in pieces:
        reasoning.read(piece)
    return reasoning.count


def _output_in(*parts: object) -> Sequence[Piece]:
    for names in (_ANSWER_FIELDS, _REASONING_FIELDS):
        if found := [value for part in parts for name in names if (value := _field(part, name))]:
            blocks = found[0] if isinstance(found[0], list) else ()
            in_block = any(_field(block, "type") in _REASONING_FIELDS for block in blocks)
            return (Piece(_text(found[0]), names is _REASONING_FIELDS or in_block),)
    return ()


def _text(value: object, depth: int = 4) -> str:
    if isinstance(value, str) or not (value and depth):
        return value if isinstance(value, str) else ""
    parts = value if isinstance(value, list) else (_field(value, name) for name in _INNER_FIELDS)
    return "".join(_text(part, depth - 1) for part in parts)


def _field(item: object, name: str) -> Any:
    return item.get(name) if isinstance(item, Mapping) else getattr(item, name, None)
