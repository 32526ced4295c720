"""One step of a search: pairs with the good side, until the scale has an answer."""

from collections.abc import Sequence

from msgspec.structs import replace

from pytest_llmperf.bisect.answers import TOO_NOISY
from pytest_llmperf.bisect.scale import Scale
from pytest_llmperf.bisect.session import Session
from pytest_llmperf.records.measurement import Measurement, Packages
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner.comparison import Against, Comparison
from pytest_llmperf.runner.series import Series
from pytest_llmperf.runner.sides import Side

_MOST_HASTY_PAIRS = 4
# For the turns beyond the first three. A large slowdown needs no more, and a pair of processes takes far longer.
_HASTY_BUDGET_S = 0.5


class StepGoal(Against):
    def __init__(self, session: Session, good: Side, scale: Scale, *, hasty: bool) -> None:
        settings = session.settings
        is_cut_short = hasty and settings.budget_s is None
        super().__init__(replace(settings, budget_s=_HASTY_BUDGET_S) if is_cut_short else settings, good)
        self.only_metric = scale.metric
        self._scale, self._hasty = scale, hasty
        self._most_pairs = min(_MOST_HASTY_PAIRS * (2 - hasty), session.most_pairs)
        self._series: Series | None = None

    def judge(self, series: Series, packages: Packages) -> Outcome:
        if series.latest.key == self._scale.outcome.key:
            self._series = series
        return super().judge(series, packages)

    def wants_count(self, outcome: Outcome) -> bool:
        return self._hasty and self._scale.by_work(self._scale.outcome.measurement) is not None

    def wants_more(self, outcomes: Sequence[Outcome], number: int) -> bool:
        series = self._series
        if not (series and series.old and series.new) or number >= self._most_pairs:
            return False
        return self._scale.is_slow(series.old, series.new, hasty=self._hasty, final=False) is None

    def sides(self, comparison: Comparison) -> tuple[Measurement, Measurement] | None:
        key = self._scale.outcome.key
        old, new = comparison.old_of(key), next((each for each in comparison.outcomes if each.key == key), None)
        return (old, new.measurement) if old and new and new.measurement.processes else None

    def is_slow(self, comparison: Comparison) -> bool | str:
        """Or why there is no answer."""
        if not (sides := self.sides(comparison)):
            key = self._scale.outcome.key
            account = comparison.old if key in comparison.new.measured else comparison.new
            return f"it cannot run: {account.why_not(key[0]).splitlines()[0]}"
        verdict = self._scale.is_slow(*sides, hasty=self._hasty, final=len(sides[0].processes) >= self._most_pairs)
        return TOO_NOISY if verdict is None else verdict


def in_words(verdict: bool | str) -> str:
    return {True: "slow", False: "fast"}[verdict] if isinstance(verdict, bool) else f"skipped, since {verdict}"
