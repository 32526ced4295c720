"""What a run is for: what it compares with, how many processes it takes, and which verdicts fail a test."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from pytest_llmperf.environments.recorded_packages import PackageSide, that_matter
from pytest_llmperf.explain.settings import all_changes
from pytest_llmperf.judge import renewal
from pytest_llmperf.judge.outcomes import differences, judge
from pytest_llmperf.machine.source import changed_variables
from pytest_llmperf.measure import declaration
from pytest_llmperf.records.measurement import Key, Machine, Measurement, Packages, Source
from pytest_llmperf.records.metrics import override_tolerances
from pytest_llmperf.records.verdicts import CodeChange, Outcome
from pytest_llmperf.runner import unguarded
from pytest_llmperf.runner.hosts.host import Host
from pytest_llmperf.runner.messages import Suite
from pytest_llmperf.runner.orphans import Orphans
from pytest_llmperf.runner.series import Series
from pytest_llmperf.runner.settings import Settings, Tolerance
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.store.baseline_file import Baseline
from pytest_llmperf.store.baseline_folder import Store

_KEPT_BASELINES = 16
USUAL_PAIRS = 8
_LIKELY_PAIRS = 3
_Goal = TypeVar("_Goal", bound="Recording")


@dataclass(frozen=True)
class Next:
    """What becomes of a test after a process."""

    outcomes: Sequence[Outcome]
    again: bool = False
    old: Side | None = None
    """The side that its next process is paired with."""


class Recording:
    """All of its processes, compared with nothing. The other goals build on it."""

    usual_processes = 5
    old: Side | None = None
    """The side that each test starts out against."""
    looks = False
    """Whether trials end as soon as the verdict is clear."""
    only_metric: str | None = None
    """If no other is of any use, the extra generations that those take are spared."""
    trials: int | None = None
    """So many, with no warm-up, where the times are of no use."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.host = settings, Host()

    def on(self: _Goal, host: Host) -> _Goal:
        """For the loops of that host. This one still knows what to record of their outcomes."""
        goal = copy(self)
        goal._move_to(host)
        return goal

    def _move_to(self, host: Host) -> None:
        self.host = host

    @property
    def most_processes(self) -> int:
        return 1 if self.settings.in_process else self.settings.processes or self.usual_processes

    @property
    def likely_processes(self) -> int:
        """For the time that is left."""
        return self.most_processes

    def judge(self, series: Series, packages: Packages) -> Outcome:
        return judge(series.latest, None, series.tolerances)

    def note(self, suite: Suite) -> None:
        """What a worker has collected."""

    def missing(self, test_id: str, outcomes: Sequence[Outcome]) -> list[Outcome]:
        """What a test whose body has passed should have measured too."""
        return []

    def takes(self, key: Key, old: Side) -> bool:
        """Whether a measurement has any use for a pair with that side."""
        return True

    def may_end_early(self, outcome: Outcome) -> bool:
        """For the first trials of a model in our own process, which runs nothing but its packages and our files."""
        return False

    def decide(self, outcomes: Sequence[Outcome], number: int) -> Next:
        return Next(outcomes, self.wants_more(outcomes, number), self.old)

    def wants_count(self, outcome: Outcome) -> bool:
        return len(outcome.measurement.processes) >= self.most_processes

    def wants_more(self, outcomes: Sequence[Outcome], number: int) -> bool:
        """For a test whose valid measurements these are, after so many processes."""
        return number < self.most_processes

    def fails(self, outcome: Outcome) -> bool:
        return outcome.verdict == "invalid"

    def progress(self, number: int, tests: Sequence[str], pairs: int | None) -> str | None:
        """For a round. `pairs` counts those with its old side, this one included."""
        return f"process {number} of {self.most_processes}" if self.most_processes > 1 else None


class Update(Recording):
    """A recording that is compared with the baselines, so that it absorbs no slowdown."""

    def __init__(self, settings: Settings, tolerance: Tolerance | None = None) -> None:
        """`tolerance` overrules the tests' own."""
        super().__init__(settings)
        self.tolerance = tolerance
        self.store = Store(Path(settings.baselines))
        self._packages = cache(self.store.packages)
        self.baselines = lru_cache(_KEPT_BASELINES)(self._find)
        self._unchanged: dict[Key, bool] = {}
        self._orphans = Orphans(Path(settings.root), self.store)

    def note(self, suite: Suite) -> None:
        self._orphans.suite = self._orphans.suite or suite

    def judge(self, series: Series, packages: Packages) -> Outcome:
        run = series.latest
        baseline, elsewhere = self.baselines(run.key, run.machine)
        evidence = self.evidence(baseline, run, packages)
        unchanged = self._unchanged[run.key] = self._is_unchanged(baseline, run, packages, evidence.get("code"))
        others = [other.machine for other in elsewhere if other.machine]
        tolerances = override_tolerances(series.tolerances, self.tolerance)
        outcome = replace(judge(run, baseline, tolerances, other_machines=others, unchanged=unchanged), **evidence)
        if outcome.reason == "no_baseline":
            return unguarded.without_baseline(outcome, self._orphans, update=self.settings.update)
        is_replaced = outcome.verdict == "stale" and self.settings.update
        return unguarded.before_replacing(outcome, baseline) if baseline and is_replaced else outcome

    def evidence(self, baseline: Baseline | None, run: Measurement, packages: Packages) -> dict[str, Any]:
        recorded = self._packages(baseline.environment) if baseline else None
        return differences(baseline, run, recorded, packages, Path(self.settings.root))

    def references(self, run: Measurement) -> list[Baseline]:
        """This machine's baseline, or else those of other machines, if they are for the same work."""
        own, elsewhere = self.baselines(run.key, run.machine)
        alike = (each for each in ([own] if own else elsewhere) if each.kind == run.kind)
        return [each for each in alike if not declaration.differences(each.declared, run.declared)]

    def to_record(self, outcome: Outcome) -> Baseline | None:
        """What an update writes, if anything."""
        run = outcome.measurement
        if outcome.verdict in ("new", "stale"):
            return Baseline.of(run)
        baseline = self.baselines(run.key, run.machine)[0]
        if not (baseline and (outcome.verdict == "improved" or renewal.is_steadier(run, baseline, outcome.tolerances))):
            return None
        # One metric's gain must not reset another's loss, or small steps that each pass would add up unseen.
        unchanged = self._unchanged[run.key] and outcome.verdict != "improved"
        carried = renewal.loss_to_carry(
            outcome, {} if outcome.verdict == "improved" else baseline.carried, unchanged=unchanged
        )
        return None if carried is None else Baseline.of(run, carried=carried)

    def wants_count(self, outcome: Outcome) -> bool:
        return super().wants_count(outcome) and outcome.verdict != "pass"

    def fails(self, outcome: Outcome) -> bool:
        doubt_fails = outcome.verdict == "inconclusive" and self.settings.fail_inconclusive
        return outcome.verdict in ("invalid", "regressed") or doubt_fails

    def _is_unchanged(
        self, baseline: Baseline | None, run: Measurement, packages: Packages, code: CodeChange | None
    ) -> bool:
        recorded = self._packages(baseline.environment) if baseline else None
        if not (baseline and recorded and run.source and code) or code.files != ():
            return False
        return not that_matter(PackageSide(recorded, baseline.source or Source()), PackageSide(packages, run.source))

    def _find(self, key: Key, machine: Machine) -> tuple[Baseline | None, list[Baseline]]:
        baseline = self.store.find(key, machine)
        return baseline, [] if baseline else self.store.on_any_machine(key)


class Check(Update):
    """It takes another process only for a suspect that can change the result."""

    usual_processes = 3
    looks = True

    @property
    def likely_processes(self) -> int:
        return min(_LIKELY_PAIRS if self.old else 1, self.most_processes)

    def judge(self, series: Series, packages: Packages) -> Outcome:
        """A test that has a baseline on any machine is not new, and recording it here could record a slowdown."""
        outcome = super().judge(series, packages)
        is_known = outcome.verdict == "new" and self.references(outcome.measurement)
        return replace(outcome, verdict="inconclusive") if is_known else outcome

    def missing(self, test_id: str, outcomes: Sequence[Outcome]) -> list[Outcome]:
        machine = next((each.measurement.machine for each in outcomes), None) or self.host.machine(
            self.settings.machine
        )
        return list(unguarded.not_measured(test_id, outcomes, self.store, machine))

    def may_end_early(self, outcome: Outcome) -> bool:
        run = outcome.measurement
        baseline = self.baselines(run.key, run.machine)[0]
        if not (baseline and outcome.verdict == "pass" and self._unchanged[run.key]):
            return False
        return not (all_changes(baseline, run) or changed_variables(baseline.source, run.source))

    def wants_count(self, outcome: Outcome) -> bool:
        return outcome.verdict in ("inconclusive", "regressed", "improved")

    def wants_more(self, outcomes: Sequence[Outcome], number: int) -> bool:
        has_failed = any(self.fails(outcome) and not outcome.suspect for outcome in outcomes)
        return number < self.most_processes and not has_failed and any(outcome.suspect for outcome in outcomes)

    def fails(self, outcome: Outcome) -> bool:
        is_uncompared = outcome.verdict == "new" or (outcome.reason == "other_hardware" and not outcome.reference)
        return super().fails(outcome) or outcome.verdict == "stale" or (is_uncompared and self.settings.strict)

    def progress(self, number: int, tests: Sequence[str], pairs: int | None) -> str | None:
        text = f"process {number} of at most {self.most_processes}, for {len(tests)} not yet settled"
        return text if number > 1 else None


def most_processes(settings: Settings) -> tuple[int, int]:
    """That a test can take alone, and then in pairs, counting both sides."""
    alone = (Recording if settings.update else Check)(settings).most_processes
    may_pair = not settings.in_process and (settings.confirm or bool(settings.against))
    return 0 if settings.against and not settings.update else alone, 2 * max(
        settings.processes or USUAL_PAIRS, 2
    ) * may_pair
