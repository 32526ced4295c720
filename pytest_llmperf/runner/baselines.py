"""A run's baselines: which one a measurement has, what its times say, and what an update writes."""

from collections.abc import Collection
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pytest_llmperf.environments.recorded_packages import PackageSide, that_matter
from pytest_llmperf.explain.settings import all_changes
from pytest_llmperf.judge import renewal
from pytest_llmperf.judge.outcomes import by_answers_alone, differences, judge
from pytest_llmperf.machine.source import changed_variables
from pytest_llmperf.measure import declaration
from pytest_llmperf.records.measurement import Key, Machine, Measurement, Packages, Source
from pytest_llmperf.records.metrics import Tolerances, resolve_tolerances
from pytest_llmperf.records.verdicts import CodeChange, Outcome
from pytest_llmperf.runner import conflicts, unguarded
from pytest_llmperf.runner.orphans import Orphans
from pytest_llmperf.runner.settings import Settings
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.store import baseline_file
from pytest_llmperf.store.baseline_file import Baseline
from pytest_llmperf.store.baseline_folder import Store

_KEPT = 16


class Baselines:
    def __init__(self, settings: Settings) -> None:
        self.store, self._settings = Store(Path(settings.baselines)), settings
        self._packages = cache(self.store.packages)
        self._find = lru_cache(_KEPT)(self._read)
        self.merged: dict[Path, Key] = {}
        self._unchanged: dict[Key, bool] = {}
        self._orphans = Orphans(Path(settings.root), self.store)

    def prepare(self, test_ids: Collection[str]) -> None:
        """Reads the baselines before any model loads. An update first resolves their merge conflicts."""
        if self._settings.update:
            merged = conflicts.resolve(self.store.of_tests(test_ids), resolve_tolerances(*self._settings.tolerances))
            self.merged |= {self.store.path(each.key, each.machine): each.key for each in merged if each.machine}
        self.store.verify(test_ids)

    def own(self, run: Measurement) -> Baseline | None:
        return self._find(run.key, run.machine)[0]

    def alike(self, run: Measurement) -> list[Baseline]:
        """This machine's baseline, or else those of other machines, if they are for the same work."""
        own, elsewhere = self._find(run.key, run.machine)
        found = (each for each in ([own] if own else elsewhere) if each.kind == run.kind)
        return [each for each in found if not declaration.differences(each.declared, run.declared)]

    def of_test(self, test_id: str, machine: Machine) -> list[Baseline]:
        """This machine's baselines of a test, or else those of all machines."""
        paths = self.store.of_test(test_id, machine) or self.store.of_test(test_id)
        return [baseline_file.read(path) for path in sorted(paths)]

    def judge(self, run: Measurement, tolerances: Tolerances, side: Side, *, records: bool) -> Outcome:
        baseline, elsewhere = self._find(run.key, run.machine)
        packages, self._orphans.suite = side.log.packages, self._orphans.suite or side.suite
        changes = self.changes(baseline, run, packages)
        unchanged = self._unchanged[run.key] = self._is_unchanged(baseline, run, packages, changes.get("code"))
        others = [other.machine for other in elsewhere if other.machine]
        outcome = replace(judge(run, baseline, tolerances, other_machines=others, unchanged=unchanged), **changes)
        if outcome.verdict == "new" and (changed := by_answers_alone(outcome, alike := self.alike(run))):
            return replace(changed, **self.changes(alike[0], run, packages))
        if outcome.reason == "no_baseline":
            return unguarded.without_baseline(outcome, self._orphans, update=self._settings.update)
        if outcome.verdict == "stale" and baseline and self._settings.update:
            return unguarded.before_replacing(outcome, baseline)
        # A test that has a baseline on any machine is not new, and recording it here could record a slowdown.
        is_known = outcome.verdict == "new" and not records and self.alike(run)
        return replace(outcome, verdict="inconclusive") if is_known else outcome

    def changes(self, baseline: Baseline | None, run: Measurement, packages: Packages) -> dict[str, Any]:
        recorded = self._packages(baseline.environment) if baseline else None
        return differences(baseline, run, recorded, packages, Path(self._settings.root))

    def is_as_recorded(self, run: Measurement) -> bool:
        """Whether files, packages, settings and variables are the baseline's. Call `judge()` first."""
        baseline = self.own(run)
        if not (baseline and self._unchanged[run.key]):
            return False
        return not (all_changes(baseline, run) or changed_variables(baseline.source, run.source))

    def has_changed(self, run: Measurement) -> bool:
        """Whether files or packages may differ from the baseline's. Call `judge()` first."""
        return not self._unchanged[run.key]

    def to_record(self, outcome: Outcome) -> Baseline | None:
        """What an update writes, if anything."""
        run = outcome.measurement
        if outcome.verdict in ("new", "stale"):
            return Baseline.of(run)
        baseline = None if outcome.answers_changed else self.own(run)
        # Neither branch's baseline was recorded on the merged code, so a pass replaces it.
        is_gain = outcome.verdict == "improved" or (outcome.verdict == "pass" and run.key in self.merged.values())
        if not (baseline and (is_gain or renewal.is_steadier(run, baseline, outcome.tolerances))):
            return None
        # One metric's gain must not reset another's loss, or small steps that each pass would add up unseen.
        unchanged = self._unchanged[run.key] and not is_gain
        carried = renewal.loss_to_carry(outcome, {} if is_gain else baseline.carried, unchanged=unchanged)
        return None if carried is None else Baseline.of(run, carried=carried)

    def _is_unchanged(
        self, baseline: Baseline | None, run: Measurement, packages: Packages, code: CodeChange | None
    ) -> bool:
        recorded = self._packages(baseline.environment) if baseline else None
        if not (baseline and recorded and run.source and code) or code.files != ():
            return False
        return not that_matter(PackageSide(recorded, baseline.source or Source()), PackageSide(packages, run.source))

    def _read(self, key: Key, machine: Machine | None) -> tuple[Baseline | None, list[Baseline]]:
        assert machine is not None
        baseline = self.store.find(key, machine)
        return baseline, [] if baseline else self.store.on_any_machine(key)
