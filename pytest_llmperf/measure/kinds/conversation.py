"""Conversations. Each exchange is stored as a trial of its own, so that it is judged as a set's prompt is."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace as replace_field
from functools import partial
from itertools import accumulate, cycle

from msgspec.structs import replace

from pytest_llmperf.measure.answers.notebook import Notebook
from pytest_llmperf.measure.chat_subjects import ChatCallable, ChatModel
from pytest_llmperf.measure.conversations import Dialogue
from pytest_llmperf.measure.kinds.stream import Repeats, StreamKind
from pytest_llmperf.measure.trials import TrialPlan, run_trial
from pytest_llmperf.records.answers import Answers
from pytest_llmperf.records.samples import Process, Trial

__tracebackhide__ = True

Chat = ChatModel | ChatCallable


class ConversationKind(StreamKind):
    """The first call, the warm-up and the counts of memory are the `longest` conversation's."""

    def __init__(self, subjects: Sequence[Chat], longest: int, plan: TrialPlan) -> None:
        super().__init__(subjects[longest], plan)
        starts = [0, *accumulate(len(each.script) for each in subjects)]
        self._chats = list(zip(subjects, starts, strict=False))
        self._longest, self._next, self._held_back = self._chats[longest], cycle(self._chats), deque[Trial]()

    def turn(self, number: int | None) -> Trial:
        """A whole conversation runs in the turn of its first message, so that no other work can evict its cache."""
        if not self._held_back:
            subject, start = next(self._next)
            self._held_back += hold(subject, self._plan, lambda plan, at: self._timed(subject, None, start + at, plan))
        self.trials.append(replace(self._held_back.popleft(), turn=number))
        return self.trials[-1]

    def process(self, trials: Sequence[Trial], *, with_health: bool = True) -> Process:
        return replace(super().process(trials, with_health=with_health), prompt_tokens=None, cached_tokens=None)

    def _begin(self) -> None:
        self._first_call = hold(self._longest[0], self._plan)[0]

    def _call_once(self) -> Trial:
        return hold(self._longest[0], self._plan)[-1]

    def _warm_once(self) -> Trial:
        """All of its exchanges count towards the time that a warm-up may take."""
        trials = hold(self._longest[0], self._plan)
        whole = Trial(waits_us=tuple(wait for each in trials for wait in each.waits_us))
        self.steady_s = whole.seconds
        return whole

    def _repeats(self) -> Iterator[Repeats]:
        subject, start = self._longest
        if openings := [trial for trial in self.trials if trial.prompt == start]:
            yield subject, self._first_call, openings

    def _answers(self) -> Answers | None:
        if self._plan.same_answers and isinstance(self._subject, ChatCallable):
            self._notebook = Notebook(self._plan)
            for subject, start in self._chats:
                assert isinstance(subject, ChatCallable)
                subject.is_tagged = False
                hold(subject, self._plan, partial(self._noted, subject, start))
        return super()._answers()

    def _noted(self, subject: Chat, start: int, plan: TrialPlan, place: int) -> Trial:
        return run_trial(subject, plan, on_answer=partial(self._notebook.note, start + place))


def hold(
    subject: Chat, plan: TrialPlan, run: Callable[[TrialPlan, int], Trial] | None = None, *, but_last: bool = False
) -> list[Trial]:
    """Runs one conversation. `setup` may clear a cache, so it runs only before the first message."""
    dialogue, trials = Dialogue(), []
    for place, messages in enumerate(subject.script):
        subject.say(dialogue.ask(messages), goes_on=place > 0)
        if but_last and place + 1 == len(subject.script):
            break
        trial = run(plan, place) if run else run_trial(subject, plan)
        heard, plan = subject.heard, replace_field(plan, setup=None)
        trials.append(replace(trial, prompt_tokens=heard.prompt_tokens, reused_tokens=heard.reused_tokens))
        dialogue.hear(heard.text)
    return trials


def up_to_its_last_message(subject: Chat, plan: TrialPlan) -> TrialPlan:
    """The plan with which a trial of the subject is its last exchange."""
    return replace_field(plan, setup=partial(hold, subject, plan, but_last=True)) if subject.script[1:] else plan
