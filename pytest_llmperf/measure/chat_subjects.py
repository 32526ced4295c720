"""Timing a chat that no cache has seen: one with images, or the exchanges of a conversation."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import takewhile
from operator import eq
from typing import Any

from pytest_llmperf.backends import words
from pytest_llmperf.backends.chat_chunks import text_of_a_reply
from pytest_llmperf.backends.protocol import Engine, Request, Server
from pytest_llmperf.measure import images
from pytest_llmperf.measure.answers import values
from pytest_llmperf.measure.callable_subject import CallableSubject
from pytest_llmperf.measure.items import ItemClock
from pytest_llmperf.measure.lengths import LengthsMet
from pytest_llmperf.measure.model_subject import ModelSubject
from pytest_llmperf.measure.stages import Stages
from pytest_llmperf.measure.subject import Heard, ReadAnswer
from pytest_llmperf.records.answers import Answers
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.samples import Trial
from pytest_llmperf.records.workload import Messages, Workload

__tracebackhide__ = True

_PREPARATION, _ENCODER = "image preparation", "image encoder"


class ChatModel(ModelSubject):
    """Each trial sends the messages of the last `say()`. Before any, it sends the first exchange of `script`."""

    def __init__(
        self, name: str, engine: Engine, workload: Workload, met: LengthsMet, script: Sequence[Messages], stages: Stages
    ) -> None:
        self.script, self._stages, self._seed = script, stages, ""
        self._processes_images = not isinstance(engine, Server) and any(map(images.of, script))
        self._in_cache: list[int] = []
        self.say(script[0], goes_on=False)
        if script[1:] and not (isinstance(engine, Server) or hasattr(engine, "detokenize")):
            raise InputError(
                "This backend cannot turn an answer into text, which conversation= needs. Give messages= instead."
            )
        workload = replace(workload, prompt=None, prompt_tokens=None, messages=images.without(script[0]))
        if self._processes_images:
            first = engine.process([images.for_a_processor(script[0], "")])[0][0]  # type: ignore[attr-defined]
            workload = replace(workload, messages=None, prompt_tokens=(len(first),) * workload.batch_size)
        super().__init__(name, engine, workload, met)

    def say(self, messages: Messages, *, goes_on: bool) -> None:
        """Sets the messages of the next trial. If it `goes_on` from the last trial, the caches are kept."""
        self._messages, self._goes_on = messages, goes_on

    @property
    def heard(self) -> Heard:
        if self.server:
            return Heard.of(self._reply)
        text = self._engine.detokenize([int(step[0]) for step in self._steps])  # type: ignore[attr-defined]
        return Heard(text, len(self._prompt), self._reply.cached_tokens)

    def prepare(self) -> None:
        if not self._goes_on:
            self._engine.reset()
            self._in_cache, self._seed = [], self.server.tag if self.server else words.new_tag()
        if self.server:
            self._request = self.request_for(self._messages, self._seed, goes_on=self._goes_on)
        elif self._processes_images:
            rows = range(self._workload.batch_size)
            self._chats = [images.for_a_processor(self._messages, f"{self._seed}{row}") for row in rows]

    def generate(self) -> Sequence[float]:
        timing_encoder = getattr(self._engine, "around_encoder") if self._processes_images else nullcontext  # noqa: B009
        with timing_encoder(lambda: self._stages.mark(_ENCODER)):
            times = super().generate()
        if not self.server:
            # The last token is never fed back.
            self._in_cache = [*self._prompt, *(int(step[0]) for step in self._steps[:-1])]
        return times

    def request(self, new_tokens: int | None = None) -> Request:
        workload, pixels = self._workload, None
        new_tokens = new_tokens or workload.new_tokens
        if self.server:
            return replace(self._request, new_tokens=new_tokens)
        if self._processes_images:
            with self._stages.mark(_PREPARATION):
                rows, pixels = self._engine.process(self._chats)  # type: ignore[attr-defined]
        else:
            rows = [self._engine.tokenize(self._messages)]
        self._prompt = list(rows[0])
        new_tokens = self._fitted(len(self._prompt), new_tokens)
        self._met.note(len(rows), len(self._prompt), new_tokens)
        cached = sum(takewhile(bool, map(eq, self._in_cache, self._prompt[:-1]))) if self.script[1:] else None
        return Request(rows, new_tokens, workload.generate, cached, workload.natural, pixels=pixels)

    def request_for(self, messages: Messages, tag: str, *, goes_on: bool) -> Request:
        """The request that sends these messages to a server."""
        workload, count = self._workload, len(words.text_in(images.without(messages)).split())
        chat = images.for_a_server(words.tagged(messages, tag), tag)
        return Request([[0] * count], workload.new_tokens, workload.generate, goes_on or None, workload.natural, chat)

    def output(self) -> str | None:
        """New pixels may give another answer."""
        return None if self._processes_images else super().output()

    def notes(self, first_call: Trial, trials: Sequence[Trial]) -> tuple[str, ...]:
        self._first_steps = self._opening()  # The first answer was to another message.
        return super().notes(first_call, trials)


class ChatCallable(CallableSubject):
    """As `ChatModel`, for a callable. Without `is_tagged` a cache may know the chat, but answers can be compared."""

    is_tagged = True

    def __init__(self, function: Callable[..., Any], keywords: Mapping[str, Any], script: Sequence[Messages]) -> None:
        super().__init__(function, keywords)
        self.script, self._tag, self.heard = script, "", Heard("")
        self.say(script[0], goes_on=False)

    def say(self, messages: Messages, *, goes_on: bool) -> None:
        self._messages, self._goes_on = messages, goes_on

    def prepare(self) -> None:
        self._tag = self._tag if self._goes_on else words.new_tag(self._tag)
        self._prompt = words.tagged(self._messages, self._tag) if self.is_tagged else self._messages
        super().prepare()

    def times_of(self, clock: ItemClock) -> Sequence[float]:
        times = super().times_of(clock)
        self.heard = heard_by(clock)
        return times

    def take_answer(self) -> ReadAnswer:
        read, text = super().take_answer(), self.heard.text
        return (lambda: Answers(variety=values.variety(text))) if self.is_tagged else read

    def notes(self, first_call: Trial, trials: Sequence[Trial]) -> tuple[str, ...]:
        """No cache can answer a repeat."""
        return ()


def heard_by(clock: ItemClock) -> Heard:
    """The reply of a call whose clock has stopped."""
    return Heard(text_of_a_reply(clock.output)[clock.reasoning_characters :], *clock.usage)
