"""Text for a server, whose tokenizer is out of our reach.

Text is cut into pieces of about a token each and numbered, so that it can be counted, cut and extended like the
token ids of any other engine. The server's usage report then gives the true count.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pytest_llmperf.backends import words
from pytest_llmperf.backends.words import TAG_WORDS, WORDS
from pytest_llmperf.records.scrubbing import scrub
from pytest_llmperf.records.workload import Messages

_PIECE = re.compile(r"\s?[A-Za-z]{1,12}|\s?\d{1,3}|\s?\S|\s+")
_WORD = f"(?:{'|'.join(WORDS)})"
_FROM_A_TAG_ON = re.compile(rf"{_WORD}(?: {_WORD}){{{TAG_WORDS - 1}}}.*")


class Prompts:
    def __init__(self) -> None:
        self.tag = ""
        self._pieces: list[str | Mapping[str, Any]] = [f" {word}" for word in WORDS]
        """Text, or the start of a message: all of it but its text."""
        self._encoded: list[tuple[object, list[int]]] = []
        self.new_tag()

    def new_tag(self) -> None:
        self.tag = words.new_tag(self.tag)

    def encode(self, text: str | Messages) -> list[int]:
        """The result is cached, since this runs on the clock and is no part of the server's time."""
        whole = text if isinstance(text, str) else [dict(message) for message in text]
        if known := next((ids for earlier, ids in self._encoded if earlier == whole), None):
            return known
        start = len(self._pieces)
        for message in [whole] if isinstance(whole, str) else whole:
            content = message if isinstance(message, str) else message.get("content")
            if not isinstance(message, str):
                self._pieces.append({**message, "content": ""} if isinstance(content, str) else message)
            self._pieces += _PIECE.findall(content) if isinstance(content, str) else []
        self._encoded.append((whole, list(range(start, len(self._pieces)))))
        return self._encoded[-1][1]

    def decode_anew(self, ids: Sequence[int], shared: int) -> str | Messages:
        """For requests that overlap. Each gets a tag of its own, after the `shared` pieces that all have in common."""
        if not shared:
            self.new_tag()
        own = words.RANDOM.choices(range(len(WORDS)), k=TAG_WORDS if shared else 0)
        return self.decode([*ids[:shared], *own, *ids[shared:]])

    def decode(self, ids: Sequence[int]) -> str | Messages:
        """Puts the tag in front, so that the server cannot take the prompt from a cache."""
        pieces = [self._pieces[id_] for id_ in ids]
        starts = [index for index, piece in enumerate(pieces) if not isinstance(piece, str)]
        parts: Any = pieces
        if not starts:
            return words.tagged_text("".join(parts), self.tag)
        messages = [dict(parts[start]) for start in starts]
        for message, start, end in zip(messages, starts, [*starts[1:], len(pieces)], strict=True):
            if end > start + 1:
                message["content"] = "".join(parts[start + 1 : end])
        # A prefix that warms a cache can end before the user's turn, and some templates refuse that.
        is_cut = all(ids[-1] != whole[-1] for _, whole in self._encoded)
        closing = [{"role": "user", "content": "."}] if is_cut and messages[-1]["role"] != "user" else []
        return words.tagged([*messages, *closing], self.tag)

    def count_words(self, ids: Sequence[int]) -> int:
        return len("".join(piece for id_ in ids if isinstance(piece := self._pieces[id_], str)).split())

    def left_out_of(self, log: str, *secrets: object) -> str:
        """The log without prompts and secrets. Whatever follows a tag is a prompt, however short."""
        return scrub(_FROM_A_TAG_ON.sub("<...>", log), [whole for whole, _ in self._encoded], secrets)
