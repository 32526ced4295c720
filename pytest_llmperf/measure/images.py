"""The images within a chat, in the form that each reader of it needs."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_llmperf.measure.pictures import Picture, of_part
from pytest_llmperf.records.errors import PromptError
from pytest_llmperf.records.limits import MAX_IMAGES
from pytest_llmperf.records.workload import Messages

__tracebackhide__ = True

_TYPES = ("image", "image_url")


def within(chat: Messages, root: Path, more: Sequence[Picture] = (), *, at: int = -1) -> Messages:
    """The chat with a `Picture` for each image part. `more` goes in front of the user's message at index `at`."""
    if len(more) + sum(map(_is_image, _parts(chat))) > MAX_IMAGES:
        raise PromptError(f"A chat may hold {MAX_IMAGES} images at most. Remove some.")
    found = _each_part(chat, lambda part: of_part(part, root) if _is_image(part) else part)
    if more:
        if not (asked := [each for each in found if each["role"] == "user"]):
            raise PromptError("images= needs a message with the role user, and this chat has none. Add one.")
        asked[at]["content"] = [*more, *_as_parts(asked[at].get("content") or [])]
    return found


def of(chat: object) -> list[Picture]:
    return [part for part in _parts(chat) if isinstance(part, Picture)]


def for_a_server(chat: Messages, seed: str) -> Messages:
    def part_for(each: Picture) -> dict[str, Any]:
        return {"type": "image_url", "image_url": {**each.settings, "url": each.url(seed)}}

    return _each_part(chat, lambda part: part_for(part) if isinstance(part, Picture) else part)


def for_a_processor(chat: Messages, seed: str) -> Messages:
    """A processor's chat template expects a list of parts in every message."""
    in_parts = [{**message, "content": _as_parts(message.get("content") or [])} for message in chat]
    return _each_part(
        in_parts, lambda part: {"type": "image", "image": part.pixels(seed)} if isinstance(part, Picture) else part
    )


def as_declared(chat: Messages) -> Messages:
    return _each_part(chat, lambda part: [part.declared, dict(part.settings)] if isinstance(part, Picture) else part)


def without(chat: Messages) -> Messages:
    return _each_part(chat, lambda part: {"type": "text", "text": ""} if isinstance(part, Picture) else part)


def require_text(chat: object, *, but_images: bool) -> None:
    """A tokenizer would write a placeholder for anything else, and its real work would never be timed."""
    for part in _parts(chat):
        kind = (
            "image" if isinstance(part, Picture) else part.get("type", "text") if isinstance(part, Mapping) else "text"
        )
        if kind in (() if but_images else _TYPES) or any(word in str(kind) for word in ("audio", "video", "file")):
            raise PromptError(
                f"This model cannot be timed on a part of type {kind!r:.40}. Use a server, "
                "or for images a vision-language model on the transformers backend."
            )


def _parts(chat: object) -> list[Any]:
    contents = (message.get("content") for message in (chat if isinstance(chat, list | tuple) else ()))
    return [part for content in contents if isinstance(content, list | tuple) for part in content]


def _each_part(chat: Messages, change: Callable[[Any], Any]) -> list[dict[str, Any]]:
    return [
        {**each, "content": list(map(change, each["content"]))}
        if isinstance(each.get("content"), list | tuple)
        else dict(each)
        for each in chat
    ]


def _as_parts(content: Any) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _TYPES
