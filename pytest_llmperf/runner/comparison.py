"""Two sides in pairs of fresh processes, until the rule is sure."""

from collections.abc import Callable, Iterable, Sequence

from msgspec import field
from msgspec.structs import replace

from pytest_llmperf.judge.outcomes import judge
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Key, Measurement, Packages, Problem, label
from pytest_llmperf.records.metrics import override_tolerances
from pytest_llmperf.records.samples import Record
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner import obstacles
from pytest_llmperf.runner.goals import USUAL_PAIRS, Check
from pytest_llmperf.runner.loop import Loop
from pytest_llmperf.runner.series import Series, judge_pairs
from pytest_llmperf.runner.settings import Settings, Tolerance
from pytest_llmperf.runner.sides import Side, SideLog


class Against(Check):
    """Against another environment, live, and not against stored times."""

    usual_processes = USUAL_PAIRS

    def __init__(
        self,
        settings: Settings,
        old: Side,
        tolerance: Tolerance | None = None,
        matters: Callable[[Outcome], bool] = lambda _: True,
    ) -> None:
        """Only an outcome that `matters` need be settled."""
        super().__init__(settings, tolerance)
        self.old: Side = old
        self._matters = matters

    def judge(self, series: Series, packages: Packages) -> Outcome:
        tolerances, log = override_tolerances(series.tolerances, self.tolerance), self.old.log
        outcome = judge_pairs(series, tolerances, self.old.name, old_packages=log.packages, new_packages=packages)
        if outcome.verdict in ("pass", "improved") and (obstacle := self._obstacle(series, packages)):
            message = f"The two sides are alike, but {obstacle}"
            return replace(outcome, verdict="inconclusive", reason="no_old_side", message=message)
        if outcome.verdict != "new":
            return replace(outcome, suspect=outcome.suspect and not series.lost_old)
        message = f"The old side has no times for it: {log.why_not(outcome.id).strip().splitlines()[0]}"
        if log.has_failed(outcome.id):
            return replace(outcome, verdict="inconclusive", reason="no_old_side", message=message)
        return replace(outcome, message=message)

    def _obstacle(self, series: Series, packages: Packages) -> str | None:
        assert series.old is not None
        old, checkout = series.old, self.old.environment.checkout
        server, baselines = old.setup and old.setup.server, self.settings.baselines
        calls_out = (
            not server and obstacles.waits_for_a_service(old) and obstacles.has_unread_edits(self.old, old, baselines)
        )
        is_shared = checkout and checkout.commit and (server == "local" or calls_out)
        found = (
            *obstacles.not_old(self.old, old, series.latest, packages),
            *obstacles.unchecked_builds(self.old, old, baselines),
        )
        return next(iter(found), obstacles.SHARED_SERVER if is_shared else None)

    def missing(self, test_id: str, outcomes: Sequence[Outcome]) -> list[Outcome]:
        taken = {each.key for each in outcomes}
        problem = Problem("not_measured", "Only the old side takes this measurement, so nothing was compared.")
        keys = sorted((key for key in self.old.log.measured - taken if key[0] == test_id), key=label)
        return [judge(Measurement(id=test_id, name=name, problem=problem), None, {}) for _, name in keys]

    def wants_count(self, outcome: Outcome) -> bool:
        return True

    def wants_more(self, outcomes: Sequence[Outcome], number: int) -> bool:
        return number < self.most_processes and any(each.suspect and self._matters(each) for each in outcomes)

    def fails(self, outcome: Outcome) -> bool:
        return super().fails(outcome) or (outcome.reason == "no_old_side" and self.settings.strict)

    def progress(self, number: int, tests: Sequence[str], pairs: int | None) -> str | None:
        return f"pair {number} of at most {self.most_processes}, for {len(tests)} not yet settled"


class Comparison(Record, frozen=True):
    outcomes: list[Outcome] = []
    before: list[Measurement] = []
    """The old side's."""
    old: SideLog = field(default_factory=SideLog)
    new: SideLog = field(default_factory=SideLog)

    @classmethod
    def of(cls, loop: Loop, tests: Sequence[str]) -> "Comparison":
        old = loop.goal.old
        ended = sorted(loop.run(tests), key=lambda each: tests.index(each.finished.id))
        return cls(
            [outcome for each in ended for outcome in each.outcomes],
            [series.old for each in ended for series in each.series.values() if series.old],
            old.log if old else SideLog(),
            loop.side.log,
        )

    @property
    def regressed(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.verdict == "regressed"]

    def old_of(self, key: Key) -> Measurement | None:
        return next((each for each in self.before if each.key == key), None)

    def new_of(self, key: Key) -> Measurement | None:
        """Only with times, as the old side's are."""
        return next(
            (each.measurement for each in self.outcomes if each.key == key and each.measurement.processes), None
        )

    @property
    def is_incomplete(self) -> bool:
        """A test failed, or only one side ran it. One that was only added, or only removed, is no gap."""
        old, new = self.old, self.new
        only_new, only_old = ({test_id for test_id, _ in a.measured - b.measured} for a, b in ((new, old), (old, new)))
        is_renamed = only_new and (only_old or new.absent)
        has_gap = any(map(old.has_not_run, only_new)) or any(map(new.has_not_run, only_old | new.absent))
        return bool(new.failed or is_renamed or has_gap)

    def require_both(self, old_name: str, new_name: str) -> None:
        if not self.outcomes:
            raise InputError(f"Nothing was measured on the {new_name} side: {self.new.why_not()}")
        if not self.old.measured:
            raise InputError(f"Nothing was measured on the {old_name} side: {self.old.why_not()}")


def ids_of(keys: Iterable[Key]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(test_id for test_id, _ in keys))
