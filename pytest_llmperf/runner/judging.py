"""Gathering the evidence for the judge, on one host: the baselines, the old sides, and the counted work."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from pytest_llmperf.judge.counts import SLOW_CALLS
from pytest_llmperf.judge.decide import (
    Decided,
    Evidence,
    OldCode,
    OldSide,
    Table,
    against_its_baseline,
    both_sides,
    decide,
)
from pytest_llmperf.judge.estimate import wants_more_turns
from pytest_llmperf.judge.outcomes import differences, judge
from pytest_llmperf.judge.rule import looks_worse
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Key, Measurement, Problem, label
from pytest_llmperf.records.metrics import value
from pytest_llmperf.records.phases import phases_of
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner import obstacles, unguarded
from pytest_llmperf.runner.baselines import Baselines
from pytest_llmperf.runner.case import Case
from pytest_llmperf.runner.footprints import blame
from pytest_llmperf.runner.hosts.host import Host
from pytest_llmperf.runner.messages import Counted
from pytest_llmperf.runner.old_sides import OldSides, Sought
from pytest_llmperf.runner.plan import Plan
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.store.baseline_file import Baseline
from pytest_llmperf.store.last_runs import LastRuns


class Judging:
    def __init__(
        self, plan: Plan, baselines: Baselines, host: Host, new: Side, named: Side | None = None, *, builds: bool = True
    ) -> None:
        """`named` is an old side that the user gave. Without `builds`, no old side is built for a baseline."""
        self.plan, self.new, self.named = plan, new, named
        self._baselines, self._host, self._builds = baselines, host, builds
        self._old_sides = OldSides(plan.settings, baselines.store, host, asked=plan.old_code == "always")
        self._sought: dict[Key, Sought] = {}
        self._has_seen_red = False
        self.with_slow_calls: set[Key] = set()
        """The measurements whose slow calls did not pass against the stored times. Their pairs take more turns."""

    def open_case(self, test_id: str) -> Case:
        """A new case, with what its baselines predict. If their code is sure to run, it joins the first crew."""
        if self.plan.settings.in_process or not self.plan.uses_baselines:
            return Case(test_id, self.named)
        machine = self._host.machine(self.plan.settings.machine)
        recorded = self._baselines.of_test(test_id, machine)
        peaks = [value("peak_memory_bytes", each) for each in recorded]
        guess = self._old_sides.guess(recorded, machine) if self.plan.old_code == "always" and self._builds else None
        return Case(
            test_id,
            self.named or guess,
            recorded_bytes=int(sum(filter(None, peaks))) if peaks and all(peaks) else None,
            has_old_memory=not self.named and all(peaks) and {each.machine for each in recorded} == {machine},
            was_exclusive=any(each.exclusive for each in recorded),
        )

    def own_baseline(self, run: Measurement) -> Baseline | None:
        return self._baselines.own(run)

    def old_side(self, key: Key) -> Side | None:
        sought = self._sought.get(key)
        return self.named or (sought.rebuilt.side if sought and sought.rebuilt else None)

    def takes(self, key: Key, old: Side | None, table: Table) -> bool:
        """Whether a measurement has any use for that old side."""
        return old is not None and (self.old_side(key) is old if key in self._sought or table.alone else True)

    def decide(self, table: Table, old: Side | None, *, is_whole: bool) -> tuple[Table, Decided]:
        """`old` is the side that gave `table.old`. A recording seeks no old side until it has all of its workers."""
        table = replace(
            table,
            alone=self.new.with_work(table.alone),
            new=self.new.with_work(table.new),
            old=old.with_work(table.old) if old else table.old,
        )
        run = table.latest
        assert run is not None
        if run.problem or not (self.plan.uses_baselines or self.named):
            return table, Decided(judge(run, None, self.plan.gates(table.tolerances)))
        if self.named:
            return table, self._against_named(table, self.named)
        old_code = self.plan.old_code if is_whole or old else "never"
        decided = self._against_baseline(table, old_code)
        if "old code" in decided.wants and run.key not in self._sought and self._builds:
            baseline = self._reference(run)
            assert baseline is not None
            self._sought[run.key] = self._old_sides.seek(baseline, decided.outcome, self.new.log.packages)
            if table.new and self.old_side(run.key) is not old:  # The guess was wrong.
                table = Table(table.tolerances, alone=table.new)
            decided = self._against_baseline(table, old_code)
        return table, decided

    def wants_more_trials(self, table: Table, *, is_early: bool) -> bool:
        """Whether the running workers should go on. Stopping `is_early` takes more than a clear verdict."""
        gates, run = self.plan.gates(table.tolerances), table.latest
        assert run is not None
        gates.pop("peak_memory_bytes", None)  # It is counted after the trials.
        if table.old and table.new:
            both = both_sides(table, gates, "", None if self.named else self._reference(run))
            return bool(both and both.needs_more and self.plan.matters(both)) and wants_more_turns(
                table.old, run, gates
            )
        if is_early and run.source is None:
            return True
        stored = self._baselines.judge(run, gates, self.new, records=False)
        if not is_early:
            return stored.needs_more
        if stored.verdict == "pass":
            return not self._baselines.is_as_recorded(run)
        evidence = Evidence(stored, self._reference(run))
        wants = decide(table, evidence, gates, records=False, old_code=self.plan.old_code).wants
        may_yet_pass = stored.needs_more and not looks_worse(stored.metrics)
        return may_yet_pass or not ("old code" in wants and self._baselines.has_changed(run))

    def wants_count(self, side: Side, table: Table, decided: Decided | None, *, is_whole: bool) -> bool:
        """Whether to count a side's work: to name a verdict's causes, or to check that an old side is really old."""
        run, plan = table.latest if side is self.new else table.old, self.plan
        if (
            not (run and run.is_countable)
            or run.key in side.work
            or (plan.only and not (plan.trials and phases_of(plan.only)))
        ):
            return False
        verdict = decided.outcome.verdict if decided else None
        if side is not self.new:
            baseline = None if self.named else self._reference(run)
            if verdict != "pass" or not (baseline and baseline.work and baseline.machine == run.machine):
                return verdict != "pass"
            then = against_its_baseline(table, baseline, plan.gates(table.tolerances))
            return then.verdict not in ("pass", "improved")
        if plan.records:
            return is_whole and not (verdict == "pass" and plan.settings.update)
        is_left_to_old_code = decided and decided.wants[:1] == ("old code",) and table.new is None
        return verdict in ("inconclusive", "regressed", "improved") and not is_left_to_old_code

    def keep_work(self, side: Side, counted: Counted) -> None:
        work, trace = counted.work, None
        try:
            trace = counted.trace and LastRuns(Path(self.plan.settings.root)).save_trace(counted.key, counted.trace)
        except InputError:
            work = replace(work, notes=(*work.notes, "No trace was saved: the project's folder cannot be written."))
        side.work[counted.key] = work, trace

    def fails(self, outcome: Outcome) -> bool:
        if self.named or not self.plan.uses_baselines:
            return self.plan.fails(outcome, is_unguarded=outcome.reason == "no_old_side")
        sought = self._sought.get(outcome.key)
        is_open = not outcome.paired and outcome.verdict in ("inconclusive", "new")
        return self.plan.fails(outcome, is_unguarded=bool(sought and sought.is_setup and is_open))

    def still_open(self, decided: Sequence[Decided]) -> list[Decided]:
        """The measurements of one test that are worth more workers. Once one has failed the test, none is."""
        self._has_seen_red |= any(each.outcome.verdict == "regressed" for each in decided)
        has_failed = any(self.fails(each.outcome) and not each.wants for each in decided)
        is_check = not self.named and self.plan.old_code != "always"
        if (has_failed and is_check) or (self._has_seen_red and self.plan.ends_at_first_red):
            return []
        return [each for each in decided if each.wants and self.plan.matters(each.outcome)]

    def missing(self, test_id: str, outcomes: Sequence[Outcome]) -> list[Outcome]:
        """An `invalid` outcome for each measurement that the test should have taken and did not."""
        if self.named:
            problem = Problem("not_measured", "Only the old side takes this measurement, so nothing was compared.")
            lacking = self.named.log.measured - {each.key for each in outcomes}
            keys = sorted((key for key in lacking if key[0] == test_id), key=label)
            return [judge(Measurement(id=test_id, name=name, problem=problem), None, {}) for _, name in keys]
        if self.plan.records:
            return []
        machine = next((each.measurement.machine for each in outcomes), None)
        machine = machine or self._host.machine(self.plan.settings.machine)
        return list(unguarded.not_measured(test_id, outcomes, self._baselines.store, machine))

    def _against_named(self, table: Table, old: Side) -> Decided:
        run, packages = table.latest, self.new.log.packages
        assert run is not None
        gates, has_times = self.plan.gates(table.tolerances), table.old and not table.lost_old
        if table.old and has_times:
            obstacle = next(
                obstacles.of_a_named_side(old, table.old, run, packages, self.plan.settings.baselines), None
            )
        else:
            why = f"The old side has no times for this test: {old.log.why_not(run.id).strip().splitlines()[0]}"
            if table.lost_old and not old.log.has_failed(run.id):
                return Decided(replace(judge(run, None, gates), message=why))
            obstacle = why
        evidence = Evidence(None, old_side=OldSide(old.name, obstacle=obstacle))
        outcome, wants = decide(table, evidence, gates, records=False, old_code="never")
        return Decided(replace(outcome, **differences(table.old, run, old.log.packages, packages)), wants)

    def _against_baseline(self, table: Table, old_code: OldCode) -> Decided:
        run, gates, records = table.alone or table.new, self.plan.gates(table.tolerances), self.plan.records
        assert run is not None
        stored, packages = self._baselines.judge(run, gates, self.new, records=records), self.new.log.packages
        baseline = self._reference(run) if old_code != "never" else None
        if (calls := stored.metrics.get(SLOW_CALLS)) and calls.verdict in ("inconclusive", "regressed"):
            self.with_slow_calls.add(run.key)
        sought = self._sought.get(run.key)
        old_side = self._old_sides.inspect(sought, table, stored, packages) if sought else None
        outcome, wants = decide(table, Evidence(stored, baseline, old_side), gates, records=records, old_code=old_code)
        if sought and sought.rebuilt and table.old:
            outcome = replace(outcome, **self._baselines.changes(baseline, run, packages))
            if outcome.paired and outcome.code and (commit := sought.rebuilt.built.code.checkout.commit):
                outcome = replace(outcome, code=replace(outcome.code, old_commit=commit))
        recorded = (baseline or self._baselines.own(run) or run).source
        outcome = blame.narrowed(outcome, recorded.footprint if recorded else None, Path(self.plan.settings.root))
        return Decided(replace(outcome, measurement=run) if records else outcome, wants)

    def _reference(self, run: Measurement) -> Baseline | None:
        """This machine's baseline, or else the one of the same work that was committed last."""
        return self._old_sides.last_committed(self._baselines.alike(run))
