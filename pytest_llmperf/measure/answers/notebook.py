"""The answers of one measurement in one worker: what its trials gave, and what it says to our own text."""

from msgspec.structs import replace

from pytest_llmperf.measure.answers import values
from pytest_llmperf.measure.subject import ReadAnswer, Subject
from pytest_llmperf.measure.trials import TrialPlan
from pytest_llmperf.records.answers import Answers, drift, in_common
from pytest_llmperf.records.errors import InputError, TrialTimeoutError
from pytest_llmperf.records.limits import positive_number

__tracebackhide__ = True


def parse_same_answers(given: object) -> bool | float | None:
    if given is None or isinstance(given, bool):
        return given
    try:
        return positive_number("same_answers", given, most=100)
    except InputError:
        raise InputError(f"same_answers must be True, False or a limit such as 0.05, not {given!r:.60}.") from None


class Notebook:
    def __init__(self, plan: TrialPlan) -> None:
        self._plan = plan
        self._by_prompt: dict[int | None, Answers | None] = {}

    def note(self, place: int | None, read: ReadAnswer) -> None:
        """Call it after each trial. `place` is the index of the trial's prompt in a set."""
        if self._plan.same_answers is not False:
            self._by_prompt[place] = in_common(self._by_prompt.get(place), _ignoring_errors(read))

    def finish(self, subject: Subject, *, asks: bool, varies: bool) -> Answers | None:
        """Only a worker that `asks` gives a model our text. Where its greedy output `varies`, it does so twice."""
        wish, setup = self._plan.same_answers, subject.describe()
        if wish is False:
            return None
        # A server on another machine may charge for each request.
        asked = self._ask(subject) if asks and (wish or not (setup and setup.server == "remote")) else None
        if asked and varies and (again := self._ask(subject)):
            asked = replace(asked, noise=round(drift(asked, again) or 0.0, 6))
        of_trials = [each for each in self._by_prompt.values() if each]
        found = in_common(asked, values.of_several(of_trials) if of_trials else None) or Answers()
        is_gated = bool(wish) or subject.keeps_its_answers
        return replace(found, gated=is_gated, limit=found.limit if isinstance(wish, bool | None) else wish)

    def _ask(self, subject: Subject) -> Answers | None:
        if not subject.predict:
            return None
        with self._plan.deadline.guard(subject.name):
            if self._plan.setup:
                self._plan.setup()
            return _ignoring_errors(subject.predict)


def _ignoring_errors(take: ReadAnswer) -> Answers | None:
    """The test has not asked for this work, so an error in it fails nothing. The judge sees what is missing."""
    try:
        return take()
    except TrialTimeoutError:
        raise
    except Exception:
        return None
