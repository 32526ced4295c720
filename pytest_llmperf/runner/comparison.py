"""Two sides in pairs of fresh processes, until the rule is sure."""

from collections.abc import Collection, Iterable, Sequence

from msgspec import field

from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Key, Measurement, Packages
from pytest_llmperf.records.metrics import override_tolerances
from pytest_llmperf.records.samples import Record
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner.goals import Check
from pytest_llmperf.runner.judging import judge
from pytest_llmperf.runner.loop import Loop
from pytest_llmperf.runner.series import Series
from pytest_llmperf.runner.settings import Settings, Tolerance
from pytest_llmperf.runner.sides import Account, Side

# The rule reads a side's process noise from their spread. Two are trusted only with a change that is plain.
_FEWEST_PAIRS = 3
_PLAIN_CHANGE = 0.25


class Against(Check):
    """Against another environment, live, and not against stored times."""

    usual_processes = 8

    def __init__(
        self, settings: Settings, old: Side, tolerance: Tolerance | None = None, keys: Collection[Key] | None = None
    ) -> None:
        """Only the measurements in `keys` need be settled."""
        super().__init__(settings, tolerance)
        self._old, self._keys = old, keys

    def judge(self, series: Series, packages: Packages) -> Outcome:
        tolerances = override_tolerances(series.tolerances, self.tolerance)
        return judge(
            series.latest,
            series.old,
            tolerances,
            old_packages=self._old.account.packages,
            new_packages=packages,
            paired=True,
        )

    def old_side(self, test_id: str) -> Side | None:
        return self._old

    def wants_count(self, outcome: Outcome) -> bool:
        return True

    def wants_more(self, outcomes: Sequence[Outcome], number: int) -> bool:
        wanted = (each for each in outcomes if self._keys is None or each.key in self._keys)
        return number < self.most_processes and not all(self.is_settled(each, number) for each in wanted)

    def is_settled(self, outcome: Outcome, pairs: int) -> bool:
        if outcome.verdict in ("new", "stale"):
            return True
        if outcome.verdict == "inconclusive":
            return pairs >= _FEWEST_PAIRS and not outcome.suspect
        is_plain = any(
            metric.verdict == "regressed" and (metric.interval is None or metric.interval[0] > _PLAIN_CHANGE)
            for metric in outcome.metrics.values()
        )
        return pairs >= _FEWEST_PAIRS - is_plain

    def progress(self, number: int, tests: Sequence[str]) -> str | None:
        return f"pair {number} of at most {self.most_processes}, for {len(tests)} not yet settled"


class Comparison(Record, frozen=True):
    outcomes: list[Outcome] = []
    before: list[Measurement] = []
    """The old side's."""
    old: Account = field(default_factory=Account)
    new: Account = field(default_factory=Account)

    @classmethod
    def of(cls, loop: Loop, tests: Sequence[str]) -> "Comparison":
        old = loop.goal.old_side("")
        ended = sorted(loop.run(tests), key=lambda each: tests.index(each.finished.id))
        return cls(
            [outcome for each in ended for outcome in each.outcomes],
            [series.old for each in ended for series in each.series.values() if series.old],
            old.account if old else Account(),
            loop.side.account,
        )

    @property
    def regressed(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.verdict == "regressed"]

    def old_of(self, key: Key) -> Measurement | None:
        return next((each for each in self.before if each.key == key), None)

    def require_both(self, old_name: str, new_name: str) -> None:
        if not self.outcomes:
            raise InputError(f"Nothing was measured on the {new_name} side: {self.new.why_not()}")
        if not self.old.measured:
            raise InputError(f"Nothing was measured on the {old_name} side: {self.old.why_not()}")


def ids_of(keys: Iterable[Key]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(test_id for test_id, _ in keys))
