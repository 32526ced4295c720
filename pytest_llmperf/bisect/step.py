"""One step of a search: a count of the work if that tells the ends apart, and else pairs with the good side."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from pytest_llmperf.bisect.answers import TOO_NOISY
from pytest_llmperf.bisect.scale import Scale
from pytest_llmperf.bisect.session import Session
from pytest_llmperf.records.measurement import Key, Packages
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner.comparison import Against, Comparison
from pytest_llmperf.runner.goals import Recording
from pytest_llmperf.runner.series import Series
from pytest_llmperf.runner.sides import Side, SideLog

_MOST_HASTY_PAIRS = 4
# For the turns beyond the first three. A large slowdown needs no more, and a pair of processes takes far longer.
_HASTY_BUDGET_S = 0.5


def take(
    session: Session, good: Side, scale: Scale, run: Callable[[Recording], Comparison], *, hasty: bool
) -> bool | str:
    """Whether the side that `run` runs is slow, or why there is no answer."""
    key = scale.outcome.key
    if hasty and scale.has_telling_work:
        comparison = run(_Count(session, scale))
        if not (counted := comparison.new_of(key)):
            return _cannot_run(comparison.new, key)
        if (verdict := scale.is_slow_by_work(counted)) is not None:
            return verdict
    goal = _Pairs(session, good, scale, hasty=hasty)
    return goal.is_slow(run(goal))


def in_words(verdict: bool | str) -> str:
    return {True: "slow", False: "fast"}[verdict] if isinstance(verdict, bool) else f"skipped, since {verdict}"


class _Count(Recording):
    trials = 1

    def __init__(self, session: Session, scale: Scale) -> None:
        super().__init__(replace(session.settings, processes=1))
        self.only_metric, self._key = scale.metric, scale.outcome.key

    def wants_count(self, outcome: Outcome) -> bool:
        return outcome.key == self._key


class _Pairs(Against):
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
        return False

    def wants_more(self, outcomes: Sequence[Outcome], number: int) -> bool:
        series = self._series
        if not (series and series.old and series.new) or number >= self._most_pairs:
            return False
        return self._scale.is_slow_by_time(series.old, series.new, hasty=self._hasty, final=False) is None

    def is_slow(self, comparison: Comparison) -> bool | str:
        key = self._scale.outcome.key
        old, new = comparison.old_of(key), comparison.new_of(key)
        if not (old and new):
            return _cannot_run(comparison.old if key in comparison.new.measured else comparison.new, key)
        final = len(old.processes) >= self._most_pairs
        verdict = self._scale.is_slow_by_time(old, new, hasty=self._hasty, final=final)
        return TOO_NOISY if verdict is None else verdict


def _cannot_run(log: SideLog, key: Key) -> str:
    return f"it cannot run: {log.why_not(key[0]).splitlines()[0]}"
