"""`prompts=`: a list or a file, and the fixed sample that is timed."""

import heapq
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from pytest_llmperf.machine.text_files import BadFileError
from pytest_llmperf.measure import prompt_files
from pytest_llmperf.records.errors import InputError, PromptError
from pytest_llmperf.records.limits import MAX_PROMPTS, MAX_PROMPTS_IN_FILE
from pytest_llmperf.records.workload import Messages, is_chat

__tracebackhide__ = True

_SAMPLED = 32


@dataclass(frozen=True, repr=False)
class Prompt:
    text: str | Messages
    number: int
    """Its place in the list or the file, from 1."""
    error: Callable[[str], InputError]
    """From a problem to an error that says where the prompt stands."""

    @property
    def characters(self) -> int:
        return len(_words(self.text))

    @contextmanager
    def naming_itself(self) -> Iterator[None]:
        try:
            yield
        except PromptError as error:
            raise self.error(str(error)) from None


def read(given: object, root: Path) -> list[Prompt]:
    if isinstance(given, str | os.PathLike):
        return sample(root / Path(given).expanduser(), prompt_files.PROMPTS, _SAMPLED)
    if hasattr(given, "columns"):  # A data frame iterates over the names of its columns.
        raise InputError('prompts= was given a whole table. Give one column, as in table["prompt"].')
    listed = list(islice(given, MAX_PROMPTS + 1)) if isinstance(given, Iterable) else []
    if isinstance(given, set | frozenset | dict) or not 0 < len(listed) <= MAX_PROMPTS:
        raise InputError(f"prompts must be a file's path, or a list of 1 to {MAX_PROMPTS:,} texts or chats.")
    if is_chat(listed):
        raise InputError("prompts= was given one chat. Put the chat in a list, or give it as messages=.")
    prompts = [_listed(text, number) for number, text in enumerate(listed, 1)]
    for prompt in prompts:
        if not ((isinstance(prompt.text, str) and prompt.text.strip()) or is_chat(prompt.text)):
            raise prompt.error('Give a text, or a chat such as [{"role": "user", "content": "Hello"}].')
    return prompts


def longest(prompts: Sequence[Prompt]) -> int:
    """The index of the longest prompt, on which memory and work are counted."""
    return max(range(len(prompts)), key=lambda place: prompts[place].characters)


def _listed(text: Any, number: int) -> Prompt:
    return Prompt(text, number, lambda problem: InputError(f"Prompt {number:,} of prompts=: {problem}"))


def sample(path: Path, kind: prompt_files.Kind, count: int) -> list[Prompt]:
    """The longest prompt, and those with the lowest checksums, so that most edits of a large file keep the sample."""
    found, line_of = prompt_files.read(path, kind)
    entries = list(islice(found, MAX_PROMPTS_IN_FILE + 1))
    if not entries:
        raise BadFileError(path, 1, f"holds no {kind.names[0]}. Write one a line, or check the path.")
    if len(entries) > MAX_PROMPTS_IN_FILE:
        raise BadFileError(
            path, line_of(entries[-1][1]), f"past the limit of {MAX_PROMPTS_IN_FILE:,} prompts. Keep fewer."
        )
    places: Iterable[int] = range(len(entries))
    if len(entries) > count:
        first_places = {_words(entries[place][0]): place for place in reversed(range(len(entries)))}
        the_longest = first_places.pop(max(first_places, key=len))
        others = heapq.nsmallest(count - 1, first_places, key=lambda words: zlib.crc32(words.encode(errors="replace")))
        places = sorted([the_longest, *map(first_places.__getitem__, others)])

    def prompt(place: int) -> Prompt:
        text, mark = entries[place]
        return Prompt(text, place + 1, lambda problem: BadFileError(path, line_of(mark), problem))

    prompts = list(map(prompt, places))
    for each in prompts:
        try:
            json.dumps(each.text, ensure_ascii=False).encode()
        except UnicodeError:
            raise each.error("not valid text. Save the file as UTF-8.") from None
    return prompts


def _words(text: str | Messages) -> str:
    return text if isinstance(text, str) else "".join([str(message.get("content") or "") for message in text])
