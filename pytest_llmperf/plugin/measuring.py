"""The hooks of the process that measures: a child, or the user's own with `--llmperf-in-process`."""

from collections.abc import Callable, Generator, Iterable, Iterator

import pytest

from pytest_llmperf.backends.pool import Pool
from pytest_llmperf.machine import packages
from pytest_llmperf.plugin import selection
from pytest_llmperf.plugin.fixtures import LLMPerf, Models
from pytest_llmperf.plugin.parent import benchmark_rows
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.report import exports
from pytest_llmperf.report.explanation import explain, next_steps
from pytest_llmperf.runner import policy
from pytest_llmperf.runner.children.messages import Measured
from pytest_llmperf.runner.metering.bench import Bench
from pytest_llmperf.runner.metering.meter import Meter
from pytest_llmperf.runner.settings import Settings


class Measuring:
    def __init__(
        self,
        settings: Settings,
        progress: Callable[[str], None],
        *,
        on_finished: Callable[[Measured, bool], None],
        earlier: Iterable[Measurement] = (),
        last_round: bool = True,
    ) -> None:
        """`on_finished` gets what each test measured, and whether all of its phases passed."""
        self._settings = settings
        self._bench = Bench(settings, Pool(progress), {each.key: each for each in earlier})
        self._on_finished = on_finished
        self._last_round = last_round
        self._meter: Meter | None = None
        self._again = False
        self._passed = True

    def end_timing(self, measured: Iterable[Measured]) -> None:
        """From now on a test only has its work counted, and is judged on these times."""
        self._bench.timing_over = True
        self._bench.earlier |= {outcome.key: outcome.measurement for each in measured for outcome in each.outcomes}

    def models_fixture(self) -> Iterator[Models]:
        yield Models(self._bench.pool, strict=self._settings.strict)
        # If tests run again to be counted, their fixtures wrap new copies, and two may not fit.
        self._bench.pool.release_wrapped()

    def fixture_for(self, item: pytest.Item) -> LLMPerf:
        return LLMPerf(self._meter_for(item), strict=self._settings.strict)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Generator[None]:
        # Here and not around the whole protocol, which a plugin may use to run a test several times.
        self._meter, self._again, self._passed = None, False, True
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        if not selection.is_ours(item):
            return (yield)
        meter = self._meter_for(item)
        try:
            yield
        except BaseException:
            self._passed = False
            if compared := [explain(each) for each in meter.outcomes.values() if each.verdict != "invalid"]:
                item.add_report_section("call", "llmperf", "\n".join(compared))
            raise
        if failure := self._conclude(item, meter):
            self._passed = False
            pytest.fail(failure, pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # On the report and not on the item, which may run again.
        if self._meter is not None:
            for outcome in self._meter.outcomes.values():
                report.user_properties.extend(exports.junit_properties(outcome))
            benchmark_rows.attach_parameters(item, report)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # A strict xfail fails a body that passed, which says nothing until the last process has judged.
        self._passed &= report.passed or (report.when == "call" and (self._again or self._count_later))

    def pytest_runtest_logfinish(self) -> None:
        outcomes = tuple(self._meter.outcomes.values()) if self._meter else ()
        measured = Measured(outcomes, packages.installed() if outcomes else {}, self._again, self._count_later)
        self._on_finished(measured, self._passed)
        self._meter = None

    @property
    def _count_later(self) -> bool:
        return self._meter is not None and self._meter.count_later

    def _conclude(self, item: pytest.Item, meter: Meter) -> str | None:
        """The failure, if this is the test's last process and there is one."""
        outcomes = list(meter.outcomes.values())
        if not outcomes and selection.marked_by_user(item):
            return (
                "This test has the llmperf marker but measured nothing. "
                "Take the llmperf fixture, and call llmperf.measure() or one of its assertions."
            )
        self._again = not self._last_round and policy.wants_another_process(outcomes, self._settings)
        failing = (
            []
            if self._again or meter.count_later
            else [each for each in outcomes if policy.fails(each, self._settings)]
        )
        return "\n\n".join(explain(each, next_steps(each, self._settings)) for each in failing) or None

    def _meter_for(self, item: pytest.Item) -> Meter:
        if self._meter is not None:
            return self._meter
        marks = list(item.iter_markers(selection.MARKER))
        problem = "The llmperf marker takes only keywords. Write model=... for the model."
        if not any(mark.args for mark in marks):
            try:
                self._meter = Meter(self._bench, item.nodeid, [mark.kwargs for mark in marks])
                return self._meter
            except InputError as error:
                problem = str(error)
        pytest.fail(problem, pytrace=False)
