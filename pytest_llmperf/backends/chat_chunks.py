"""What a chunk of a chat stream holds: answer, reasoning, or only bookkeeping such as a role or a usage report."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_ANSWER_FIELDS = ("content", "text", "response", "refusal", "tool_calls", "function_call", "tool_call_chunks")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_INNER_FIELDS = ("text", "thinking", "reasoning", "partial_json", "function", "name", "arguments", "args", "delta")
_EVENT_PREFIXES = ("response.", "message_", "content_block_")
_REPEATS = ("text", "thinking", "input_json", "citation", "signature")
_REPEAT_PREFIXES = ("content.", "refusal.", "tool_calls.", "logprobs.")
_OPENS, _CLOSES = "<think>", "</think>"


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


def is_repeat(item: object) -> bool:
    """The stream helpers of OpenAI's and Anthropic's SDKs follow a chunk with events that say the same again."""
    kind = _field(item, "type")
    return isinstance(kind, str) and (kind in _REPEATS or kind.startswith(_REPEAT_PREFIXES))


def once_counted(item: object) -> bool:
    """Whether the first edition of the counting took this bookkeeping for a token."""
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
