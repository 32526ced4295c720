"""What one arrival sends: a prompt, or a whole conversation, each message after the reply to the last."""

from collections.abc import Awaitable, Callable, Sequence
from itertools import accumulate, cycle
from typing import NamedTuple

from pytest_llmperf.backends import words
from pytest_llmperf.backends.failure import Failure
from pytest_llmperf.machine import probe
from pytest_llmperf.measure.conversations import Dialogue
from pytest_llmperf.measure.load.arrivals import Send
from pytest_llmperf.measure.subject import Heard
from pytest_llmperf.records.workload import Messages


class Question(NamedTuple):
    """One request."""

    number: int | None
    """Rises in the order of arrivals. A request without a number is not counted."""
    subject: int
    part: int
    """The place of its prompt or its exchange."""
    due_s: float
    chat: Messages | None = None
    """All that has been said, where the subject has a script."""
    tag: str = ""
    goes_on: bool = False
    needs_reply: bool = False


Ask = Callable[[Question], Awaitable[Failure | Heard]]


def sending(ask: Ask, scripts: Sequence[Sequence[Messages | None]]) -> Send:
    """A subject that brings its own prompt has the script `[None]`. A conversation ends with its first failure."""
    others, starts = cycle(range(len(scripts))), [0, *accumulate(map(len, scripts))]

    async def send(number: int | None, due_s: float) -> Failure | None:
        subject = next(others) if number is None else number % len(scripts)
        script, dialogue = scripts[subject], Dialogue()
        tag = words.new_tag() if script[0] else ""
        for place, messages in enumerate(script):
            own = None if number is None else number * starts[-1] + place
            chat, is_last = messages and dialogue.ask(messages), place + 1 == len(script)
            heard = await ask(Question(own, subject, starts[subject] + place, due_s, chat, tag, place > 0, not is_last))
            if isinstance(heard, Failure):
                return heard
            dialogue.hear(heard.text)
            due_s = probe.now()
        return None

    return send
