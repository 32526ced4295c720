"""Telling a chat stream's bookkeeping, such as a role or a usage report, from its output."""

from collections.abc import Mapping
from typing import Any

_OUTPUT_FIELDS = (
    *("content", "text", "response", "refusal", "reasoning_content", "reasoning", "thinking"),
    *("tool_calls", "function_call", "tool_call_chunks"),
)
_EVENT_PREFIXES = ("response.", "message_", "content_block_")


def is_empty_chunk(item: object) -> bool:
    """Whether this is a chat chunk with no output. Anything that is not a known kind of chunk is a token."""
    choices = _field(item, "choices")
    if isinstance(choices, list):  # OpenAI's chat and completions, which most servers and llama-cpp copy.
        return not any(_has_output(choice) or _has_output(_field(choice, "delta")) for choice in choices)
    if isinstance(_field(item, "done"), bool):  # Ollama.
        return not (_has_output(item) or _has_output(_field(item, "message")))
    kind = _field(item, "type")
    if not isinstance(kind, str):
        return False
    if kind == "AIMessageChunk":  # LangChain.
        return not (_has_output(item) or _has_output(_field(item, "additional_kwargs")))
    # Typed events, as in OpenAI's Responses and Anthropic's Messages. There, message_delta is the stop reason.
    return kind == "ping" or (kind.startswith(_EVENT_PREFIXES) and not kind.endswith((".delta", "block_delta")))


def _has_output(part: object) -> bool:
    return part is not None and any(_field(part, name) for name in _OUTPUT_FIELDS)


def _field(item: object, name: str) -> Any:
    return item.get(name) if isinstance(item, Mapping) else getattr(item, name, None)
