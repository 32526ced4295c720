"""Several prompts in one measurement. Each turn takes the next, so that the sides of a pair take the same."""

from collections.abc import Iterator, Sequence
from statistics import median_low

from msgspec.structs import replace

from pytest_llmperf.measure.kinds.stream import Repeats, StreamKind
from pytest_llmperf.measure.subject import Subject
from pytest_llmperf.measure.trials import TrialPlan, run_trial
from pytest_llmperf.records.errors import InvalidMeasurementError
from pytest_llmperf.records.samples import Process, Trial

__tracebackhide__ = True


class PromptSetKind(StreamKind):
    """The first call, and the counts of memory, are the `longest` prompt's."""

    def __init__(self, subjects: Sequence[Subject], longest: int, plan: TrialPlan) -> None:
        super().__init__(subjects[longest], plan)
        self._subjects = subjects
        self._first_calls: dict[Subject, Trial] = {}

    def turn(self, number: int | None) -> Trial:
        place = len(self.trials) % len(self._subjects)
        subject = self._subjects[place]
        self.trials.append(replace(self._timed(subject, number, place), prompt_tokens=subject.prompt_tokens))
        if subject.kind != self.kind:
            raise InvalidMeasurementError(
                "unstable_workload",
                f"{subject.name} returns a stream for some prompts and one value for others. Check whether some "
                "prompts return an error.",
            )
        return self.trials[-1]

    def process(self, trials: Sequence[Trial], *, with_health: bool = True) -> Process:
        lengths = [subject.prompt_tokens or 0 for subject in self._subjects]
        process = super().process(trials, with_health=with_health)
        return replace(process, prompt_tokens=median_low(lengths) or None)

    def end_timing(self) -> None:
        super().end_timing()
        first_calls = (
            Trial(prompt=place, queued_us=first.queued_us, waits_us=(first.whole_us,))
            for place, each in enumerate(self._subjects)
            if each is not self._subject and (first := self._first_calls.get(each))
        )
        self._process = replace(self._process, first_calls=tuple(first_calls))

    def _warm(self) -> int:
        """Each prompt once, since a kernel may plan for each length."""
        others = [each for each in self._subjects if each is not self._subject] if self._plan.warmup is None else []
        count = super()._warm()
        # The very first call pays for what all prompts share, such as compiling. Only the others' can show a cache.
        self._first_calls = {each: run_trial(each, self._plan) for each in others} or {self._subject: self._first_call}
        return count + len(others)

    def _repeats(self) -> Iterator[Repeats]:
        for place, subject in enumerate(self._subjects):
            if trials := self.trials[place :: len(self._subjects)]:
                yield subject, self._first_calls.get(subject, trials[0]), trials
