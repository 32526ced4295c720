"""One measurement in one process: its baseline, what earlier processes saw, and its verdict so far."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace as replace_field
from pathlib import Path

from msgspec.structs import replace

from pytest_llmperf.backends.pytorch import devices
from pytest_llmperf.machine import packages
from pytest_llmperf.measure import declaration
from pytest_llmperf.measure.trials import Observation, Plan
from pytest_llmperf.records.errors import InvalidMeasurementError
from pytest_llmperf.records.measurement import Measurement, Problem
from pytest_llmperf.records.samples import Process
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner import judging
from pytest_llmperf.runner.metering import inspection
from pytest_llmperf.runner.metering.bench import Bench
from pytest_llmperf.runner.metering.targets import Target
from pytest_llmperf.runner.public.result import Result
from pytest_llmperf.store.baseline_folder import Store

__tracebackhide__ = True


class Case:
    def __init__(
        self, bench: Bench, blank: Measurement, target: Target, plan: Plan, tolerances: Mapping[str, float]
    ) -> None:
        """`blank` says what is measured and where, and has no times."""
        assert blank.machine is not None
        self.target = target
        self.measurement = bench.earlier.get(blank.key, blank)
        self.outcome: Outcome | None = None
        self.count_later = False
        self._bench = bench
        self._blank = blank
        self._tolerances = tolerances
        self._store = Store(Path(bench.settings.baselines))
        self._baseline = self._store.find(blank.key, blank.machine)
        self._comparable = self._baseline if self._baseline and self._baseline.declared == blank.declared else None
        self.plan = replace_field(
            plan,
            count_memory=not self.measurement.processes,
            is_clear=self._is_clear if bench.settings.mode == "check" else None,
        )

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """Around all that can find the numbers wrong, so that the verdict is `invalid`."""
        try:
            yield
        except InvalidMeasurementError as error:
            self.measurement = replace(self._blank, problem=Problem(error.reason, str(error)))
            self._judge()
            raise InvalidMeasurementError(error.reason, f"invalid ({error.reason}): {error}") from None

    def needs_times(self) -> bool:
        """It has them all when its test runs again only to be counted."""
        with self.refusing():
            _require_same_work(self.measurement, self._blank)
        return not (self._bench.timing_over and self.measurement.processes)

    def time(self, observe: Callable[[], Observation]) -> None:
        """Add this process's times. If memory is short, other models make room and it starts again."""
        with self.refusing():
            while True:
                try:
                    return self.add(observe())
                except Exception as error:
                    if not self.make_room(error):
                        raise

    def make_room(self, error: Exception) -> bool:
        return self._bench.pool.make_room(error, keep=self.target.slot)

    def add(self, seen: Observation) -> None:
        so_far, load_s = self.measurement, self.target.slot.load_s if self.target.slot else None
        self.measurement = replace(
            so_far,
            setup=seen.setup or so_far.setup,
            notes=tuple(seen.notes or so_far.notes),
            processes=(*so_far.processes, replace(seen.process, load_s=load_s and round(load_s, 3))),
        )

    def settle(self) -> None:
        """Judge it, and count its work if that is due."""
        with self.refusing():
            outcome = self._judge()
            if inspection.is_due(outcome, self._bench.settings):
                self._count_work(outcome)

    def result(self, measurement: Measurement | None = None) -> Result:
        """Of the measurement, or of a part of it."""
        baseline = self._comparable.processes if self._comparable else ()
        return Result(measurement or self.measurement, baseline, check_limits=self._bench.settings.check_limits)

    def _is_clear(self, process: Process) -> bool:
        candidate = replace(self._blank, processes=(*self.measurement.processes, process))
        return self._comparable is None or not judging.judge(candidate, self._comparable, self._tolerances).suspect

    def _count_work(self, outcome: Outcome) -> None:
        settings, on_gpu, may_trace = self._bench.settings, bool(devices.cuda_in_use()), self._bench.timing_over
        if on_gpu and not may_trace and not settings.in_process:
            self.count_later = True
            return
        root = Path(settings.root) if outcome.verdict in ("regressed", "inconclusive") else None
        subject = self.target.to_count(self.measurement)
        self.measurement = inspection.with_work(
            self.measurement, subject, self.plan, on_gpu=on_gpu and may_trace, trace_under=root
        )
        self._judge()

    def _judge(self) -> Outcome:
        baseline = self._baseline
        elsewhere = [] if baseline else self._store.on_any_machine(self._blank.key)
        self.outcome = judging.judge(
            self.measurement,
            baseline,
            self._tolerances,
            old_packages=self._store.packages(baseline.environment) if baseline else None,
            new_packages=packages.installed(),
            other_machines=[other.machine for other in elsewhere if other.machine],
        )
        return self.outcome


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
