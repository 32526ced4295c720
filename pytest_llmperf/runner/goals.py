"""What a run is for: what it compares with, how many processes it takes, and which verdicts fail a test."""

from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

from pytest_llmperf.records.measurement import Key, Machine, Packages
from pytest_llmperf.records.metrics import override_tolerances
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner.judging import judge
from pytest_llmperf.runner.series import Series
from pytest_llmperf.runner.settings import Settings, Tolerance
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.store.baseline_file import Baseline
from pytest_llmperf.store.baseline_folder import Store

_KEPT_BASELINES = 16


class Recording:
    """All of its processes, compared with nothing. The other goals build on it."""

    usual_processes = 5
    looks = False
    """Whether trials end as soon as the verdict is clear."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @property
    def most_processes(self) -> int:
        return 1 if self.settings.in_process else self.settings.processes or self.usual_processes

    def judge(self, series: Series, packages: Packages) -> Outcome:
        return judge(series.latest, None, series.tolerances)

    def old_side(self, test_id: str) -> Side | None:
        """The one that this test's next process is paired with."""
        return None

    def wants_count(self, outcome: Outcome) -> bool:
        return len(outcome.measurement.processes) >= self.most_processes

    def wants_more(self, outcomes: Sequence[Outcome], number: int) -> bool:
        """For a test whose valid measurements these are, after so many processes."""
        return number < self.most_processes

    def fails(self, outcome: Outcome) -> bool:
        return outcome.verdict == "invalid"

    def progress(self, number: int, tests: Sequence[str]) -> str | None:
        return f"process {number} of {self.most_processes}" if self.most_processes > 1 else None


class Update(Recording):
    """A recording that is compared with the baselines, so that it absorbs no slowdown."""

    def __init__(self, settings: Settings, tolerance: Tolerance | None = None) -> None:
        """`tolerance` overrules the tests' own."""
        super().__init__(settings)
        self.tolerance = tolerance
        self.store = Store(Path(settings.baselines))
        self._packages = cache(self.store.packages)
        self._baseline = lru_cache(_KEPT_BASELINES)(self._find)

    def judge(self, series: Series, packages: Packages) -> Outcome:
        run = series.latest
        baseline, elsewhere = self._baseline(run.key, run.machine)
        return judge(
            run,
            baseline,
            override_tolerances(series.tolerances, self.tolerance),
            old_packages=self._packages(baseline.environment) if baseline else None,
            new_packages=packages,
            other_machines=[other.machine for other in elsewhere if other.machine],
        )

    def wants_count(self, outcome: Outcome) -> bool:
        return super().wants_count(outcome) and outcome.verdict != "pass"

    def fails(self, outcome: Outcome) -> bool:
        doubt_fails = outcome.verdict == "inconclusive" and self.settings.fail_inconclusive
        return outcome.verdict in ("invalid", "regressed") or doubt_fails

    def _find(self, key: Key, machine: Machine) -> tuple[Baseline | None, list[Baseline]]:
        baseline = self.store.find(key, machine)
        return baseline, [] if baseline else self.store.on_any_machine(key)


class Check(Update):
    """It takes another process only for a suspect that can change the result."""

    usual_processes = 3
    looks = True

    def wants_count(self, outcome: Outcome) -> bool:
        return outcome.verdict in ("inconclusive", "regressed", "improved")

    def wants_more(self, outcomes: Sequence[Outcome], number: int) -> bool:
        has_failed = any(self.fails(outcome) and not outcome.suspect for outcome in outcomes)
        return number < self.most_processes and not has_failed and any(outcome.suspect for outcome in outcomes)

    def fails(self, outcome: Outcome) -> bool:
        unguarded = outcome.verdict == "stale" or (outcome.verdict == "new" and self.settings.strict)
        return super().fails(outcome) or unguarded

    def progress(self, number: int, tests: Sequence[str]) -> str | None:
        text = f"process {number} of at most {self.most_processes}, for {len(tests)} not yet settled"
        return text if number > 1 else None
