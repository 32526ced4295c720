"""Several prompts in one measurement. Each turn takes the next, so that the sides of a pair take the same."""

from collections.abc import Sequence
from statistics import median_low

from msgspec.structs import replace

from pytest_llmperf.measure.kinds.stream import StreamKind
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

    def turn(self, number: int | None) -> Trial:
        place = len(self.trials) % len(self._subjects)
        subject = self._subjects[place]
        self.trials.append(replace(self._timed(subject, number), prompt=place, prompt_tokens=subject.prompt_tokens))
        if subject.kind != self.kind:
            raise InvalidMeasurementError(
                "unstable_workload",
                f"{subject.name} returns a stream for some prompts and one value for others. Check for an error.",
            )
        return self.trials[-1]

    def process(self, trials: Sequence[Trial], *, with_health: bool = True) -> Process:
        lengths = [subject.prompt_tokens or 0 for subject in self._subjects]
        return replace(super().process(trials, with_health=with_health), prompt_tokens=median_low(lengths) or None)

    def _warm(self) -> int:
        """Each prompt once, since a kernel may plan for each length."""
        others = [each for each in self._subjects if each is not self._subject] if self._plan.warmup is None else []
        count = super()._warm()
        for subject in others:
            run_trial(subject, self._plan)
        return count + len(others)
