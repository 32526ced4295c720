"""A model with its workload, or a callable: its subjects, and the kind of measurement that times them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, cast

from pytest_llmperf.backends.pool import Slot
from pytest_llmperf.measure import prompts
from pytest_llmperf.measure.kinds.conversation import Chat, ConversationKind, up_to_its_last_message
from pytest_llmperf.measure.kinds.load import LoadKind
from pytest_llmperf.measure.kinds.prompt_set import PromptSetKind
from pytest_llmperf.measure.kinds.stream import StreamKind
from pytest_llmperf.measure.load.plan import LoadPlan
from pytest_llmperf.measure.prompts import Prompt
from pytest_llmperf.measure.subject import Subject
from pytest_llmperf.measure.trials import TrialPlan
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.workload import Messages

__tracebackhide__ = True


@dataclass(frozen=True)
class Work:
    """Its methods load the model."""

    declared: dict[str, Any]
    slot: Slot | None
    prompts: Sequence[Prompt]
    """Each is a prompt or a whole conversation."""
    subject_for: Callable[[str | Messages | None], Subject]
    layout: tuple[tuple[int, int], ...]
    """As `Measurement.conversations`."""

    def open(self, plan: TrialPlan) -> StreamKind:
        subjects = self._subjects()
        if self.layout:
            return ConversationKind(cast(list[Chat], subjects), self._longest, plan)
        return PromptSetKind(subjects, self._longest, plan) if self.prompts else StreamKind(subjects[0], plan)

    def open_under_load(self, load: LoadPlan, plan: TrialPlan) -> StreamKind:
        return LoadKind(
            self._subjects(),
            self._longest,
            plan,
            in_conversations(load, self.layout),
            is_conversation=bool(self.layout),
        )

    def to_count(self, _timed: Measurement, plan: TrialPlan) -> tuple[Subject, TrialPlan]:
        subject = self._subjects()[self._longest]
        return subject, up_to_its_last_message(cast(Chat, subject), plan) if self.layout else plan

    @property
    def _longest(self) -> int:
        return prompts.longest(self.prompts) if self.prompts else 0

    def _subjects(self) -> list[Subject]:
        return list(map(self._subject, self.prompts)) or [self.subject_for(None)]

    def _subject(self, prompt: Prompt) -> Subject:
        with prompt.naming_itself():
            return self.subject_for(prompt.text)


def in_conversations(load: LoadPlan, layout: Sequence[tuple[int, int]]) -> LoadPlan:
    lengths = [length for _, length in layout] or [1]
    return replace(load, length=fmean(lengths), longest=max(lengths))
