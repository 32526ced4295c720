"""The measurements of one test in one process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from dataclasses import replace as replace_field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pytest_llmperf.backends.pool import Pool
from pytest_llmperf.backends.pytorch import devices
from pytest_llmperf.baseline.baseline_file import Baseline
from pytest_llmperf.baseline.store import Store
from pytest_llmperf.machine import nvml, packages
from pytest_llmperf.machine.identity import identify
from pytest_llmperf.measure.deadline import Deadline
from pytest_llmperf.measure.lengths import LengthsMet
from pytest_llmperf.measure.pacing import DEFAULT_BUDGET_S
from pytest_llmperf.measure.trials import Observation, Plan, observe
from pytest_llmperf.records.errors import InputError, InvalidMeasurementError
from pytest_llmperf.records.limits import MAX_TRIALS, whole_number
from pytest_llmperf.records.measurement import Key, Measurement, Problem
from pytest_llmperf.records.metrics import resolve_tolerances
from pytest_llmperf.records.samples import Process
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.run import declaration, inspection, judging, keywords, targets
from pytest_llmperf.run.result import Result
from pytest_llmperf.run.settings import Settings

__tracebackhide__ = True


@dataclass
class Bench:
    """What the tests of one process share."""

    settings: Settings
    pool: Pool
    earlier: dict[Key, Measurement] = field(default_factory=dict)
    """What has been measured so far."""
    met: LengthsMet = field(default_factory=LengthsMet)
    timing_over: bool = False
    """Tracing GPU kernels leaves every later launch in the process slower, so it waits until all tests are timed.
    The tests that need it then run once more, and only count."""


class Meter:
    def __init__(self, bench: Bench, test_id: str, markers: Sequence[Mapping[str, Any]]) -> None:
        """`markers` holds the keywords of each marker, the closest first."""
        for marker in markers:
            keywords.check(marker, keywords.MARKER_KEYWORDS, "marker keyword")
        self.outcomes: dict[str | None, Outcome] = {}
        self.count_later = False
        self._results: list[Result] = []
        self._bench = bench
        self._settings = bench.settings
        self._store = Store(Path(bench.settings.baselines))
        self._test_id = test_id
        self._marker = keywords.merge(*markers)

    def only_result(self) -> Result:
        if len(self._results) > 1:
            raise InputError("This test has several measurements. Assert on the result that measure() returned.")
        return self._results[0] if self._results else self.measure(None, {})

    def measure(self, target_given: object, given: Mapping[str, Any]) -> Result:
        keywords.check(given, keywords.MEASURE_KEYWORDS, "keyword of measure()")
        merged = keywords.merge(given, self._marker)
        name = self._new_name(merged.get("name"))
        tolerances = resolve_tolerances(
            given.get("tolerance"), self._marker.get("tolerance"), *self._settings.tolerances
        )
        plan = self._plan(merged)
        target = targets.resolve(
            target_given, given, self._marker, self._bench.pool, self._bench.met, Path(self._settings.root)
        )
        machine = identify(self._settings.machine)
        blank = Measurement(
            id=self._test_id,
            name=name,
            declared=target.declared,
            machine=machine,
            environment=packages.digest(packages.installed()),
            driver=nvml.driver_version(),
        )
        baseline = self._store.find(blank.key, machine)
        comparable = baseline if baseline and baseline.declared == blank.declared else None
        try:
            measurement = self._add_process(blank, target, plan, comparable, tolerances)
            outcome = self._judge(measurement, baseline, tolerances)
            if inspection.is_due(outcome, self._settings):
                self._judge(self._add_work(outcome, target, plan), baseline, tolerances)
        except InvalidMeasurementError as error:
            self._judge(replace(blank, problem=Problem(error.reason, str(error))), baseline, tolerances)
            raise InvalidMeasurementError(error.reason, f"invalid ({error.reason}): {error}") from None
        self._results.append(Result(measurement, comparable.processes if comparable else ()))
        return self._results[-1]

    def _new_name(self, name: object) -> str | None:
        if not (name is None or (isinstance(name, str) and name)):
            raise InputError(f"name must be a string with text in it, not {name!r:.60}.")
        if name in self.outcomes:
            which = "without a name" if name is None else f"named {name!r}"
            raise InputError(f"This test already has a measurement {which}. Give each its own name=.")
        return name

    def _plan(self, merged: Mapping[str, Any]) -> Plan:
        settings, setup = self._settings, merged.get("setup")
        if setup is not None and not callable(setup):
            raise InputError(f"setup must be a callable that takes no arguments, not {setup!r:.60}.")
        return Plan(
            deadline=Deadline(settings.timeout_s, disposable_process=not settings.in_process),
            budget_s=DEFAULT_BUDGET_S if settings.budget_s is None else settings.budget_s,
            trials=whole_number("trials", merged["trials"], most=MAX_TRIALS) if "trials" in merged else None,
            warmup=whole_number("warmup", merged["warmup"], least=0, most=MAX_TRIALS) if "warmup" in merged else None,
            setup=setup,
        )

    def _add_process(
        self,
        blank: Measurement,
        target: targets.Target,
        plan: Plan,
        baseline: Baseline | None,
        tolerances: Mapping[str, float],
    ) -> Measurement:
        so_far = self._bench.earlier.get(blank.key, blank)
        _require_same_work(so_far, blank)
        if self._bench.timing_over and so_far.processes:
            return so_far

        def is_clear(process: Process) -> bool:
            candidate = replace(blank, processes=(*so_far.processes, process))
            return baseline is None or not judging.judge(candidate, baseline, tolerances).suspect

        checking = self._settings.mode == "check"
        plan = replace_field(plan, count_memory=not so_far.processes, is_clear=is_clear if checking else None)
        seen = self._observe(target, plan)
        load_s = target.slot.load_s if target.slot else None
        process = replace(seen.process, load_s=load_s and round(load_s, 3))
        notes = tuple(seen.notes or so_far.notes)
        return replace(so_far, setup=seen.setup or so_far.setup, notes=notes, processes=(*so_far.processes, process))

    def _add_work(self, outcome: Outcome, target: targets.Target, plan: Plan) -> Measurement:
        on_gpu, may_trace = bool(devices.cuda_in_use()), self._bench.timing_over
        if on_gpu and not may_trace and not self._settings.in_process:
            self.count_later = True
            return outcome.measurement
        root = Path(self._settings.root) if outcome.verdict in ("regressed", "inconclusive") else None
        return inspection.with_work(
            outcome.measurement, target.subject(), plan, on_gpu=on_gpu and may_trace, trace_under=root
        )

    def _observe(self, target: targets.Target, plan: Plan) -> Observation:
        while True:
            try:
                return observe(target.subject(), plan)
            except Exception as error:
                if not self._bench.pool.make_room(error, keep=target.slot):
                    raise

    def _judge(self, measurement: Measurement, baseline: Baseline | None, tolerances: Mapping[str, float]) -> Outcome:
        elsewhere = [] if baseline else self._store.on_any_machine(measurement.key)
        self.outcomes[measurement.name] = judging.judge(
            measurement,
            baseline,
            tolerances,
            old_packages=self._store.packages(baseline.environment) if baseline else None,
            new_packages=packages.installed(),
            other_machines=[other.machine for other in elsewhere if other.machine],
        )
        return self.outcomes[measurement.name]


def _require_same_work(earlier: Measurement, now: Measurement) -> None:
    if found := declaration.differences(earlier.declared, now.declared):
        raise InvalidMeasurementError(
            "unstable_workload",
            f"The work is not what the earlier process measured: {'; '.join(found)}. "
            "Make the test declare the same work every time.",
        )
    if (earlier.environment, earlier.machine) != (now.environment, now.machine):
        raise InvalidMeasurementError(
            "environment_changed",
            "The packages or the hardware have changed since the earlier process. Run `pytest --llmperf` again.",
        )
