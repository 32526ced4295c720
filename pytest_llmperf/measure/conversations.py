"""`conversation=`: the user's messages from a list or a file, and a conversation as far as it has come."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pytest_llmperf.measure import prompt_files, prompts
from pytest_llmperf.measure.prompts import Prompt
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.limits import MAX_PROMPTS
from pytest_llmperf.records.workload import Messages

__tracebackhide__ = True

_SAMPLED = 4


def read(given: object, root: Path) -> list[Prompt]:
    """The conversations that `conversation=` gives. The text of each is a chat without the assistant's answers."""
    if isinstance(given, str | os.PathLike):
        found = prompts.sample(root / Path(given).expanduser(), prompt_files.CONVERSATIONS, _SAMPLED)
    else:
        are_several = (
            isinstance(given, list | tuple) and given and all(isinstance(each, list | tuple) for each in given)
        )
        listed = given[: MAX_PROMPTS + 1] if are_several and isinstance(given, list | tuple) else [given]
        found = [_listed(each, number) for number, each in enumerate(listed, 1)]
    if sum(len(script_of(each.text)) for each in found) > MAX_PROMPTS:
        raise InputError(
            f"The conversations of a measurement may have at most {MAX_PROMPTS:,} messages in all. Remove some."
        )
    return found


def script_of(chat: str | Messages) -> list[Messages]:
    """What is sent in each exchange: a user message and any others before it, such as a system message."""
    assert not isinstance(chat, str)
    ends = [place + 1 for place, message in enumerate(chat) if message["role"] == "user"]
    return [chat[start:end] for start, end in zip([0, *ends], ends, strict=False)]


class Dialogue:
    def __init__(self) -> None:
        self.messages: list[Mapping[str, Any]] = []

    def ask(self, messages: Messages) -> Messages:
        """Adds the messages, and returns the whole chat so far."""
        self.messages += messages
        return list(self.messages)

    def hear(self, reply: str) -> None:
        """Servers refuse an empty message, and a model that reasons may not get as far as its answer."""
        self.messages.append({"role": "assistant", "content": reply if reply.strip() else "..."})


def _listed(given: object, number: int) -> Prompt:
    error = partial(_error, number)
    try:
        chat = prompt_files.conversation_in(given)
    except ValueError as problem:
        raise error(f"{problem}.") from None
    if chat is None:
        raise error('The conversation has no user message. Give a list such as ["Hello", "Tell me more"].')
    return Prompt(chat, number, error)


def _error(number: int, problem: str) -> InputError:
    return InputError(f"Conversation {number:,} of conversation=: {problem}")


def layout(conversations: Sequence[Prompt]) -> tuple[tuple[int, int], ...]:
    return tuple((each.number, len(script_of(each.text))) for each in conversations)


def exchanges(conversations: Sequence[Prompt]) -> list[Prompt]:
    """Each exchange as a prompt of its own, under the number of its conversation."""
    return [Prompt(said, each.number, each.error) for each in conversations for said in script_of(each.text)]
