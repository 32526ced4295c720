"""The hooks of the process that measures: a worker, or the user's own with `--llmperf-in-process`."""

from collections.abc import Generator, Iterator

import pytest

from pytest_llmperf.machine.inputs import connections
from pytest_llmperf.plugin import grouping, selection
from pytest_llmperf.plugin.fixtures import LLMPerf, Models
from pytest_llmperf.plugin.parent import benchmark_rows
from pytest_llmperf.plugin.recorder import TestRecorder
from pytest_llmperf.plugin.timing import WorkerState
from pytest_llmperf.records.errors import InputError, LlmperfError
from pytest_llmperf.report.workflow_commands import escape_commands
from pytest_llmperf.runner.messages import BodyEnded, Decision, Finished, Started

_MEASURED_NOTHING = (
    "This test has the llmperf marker but measured nothing. "
    "Take the llmperf fixture, and call llmperf.measure() or one of its assertions."
)


class Measuring:
    def __init__(self, state: WorkerState) -> None:
        self._state = state
        self._recorder: TestRecorder | None = None
        self._decision, self._passed = Decision(), True

    def models_fixture(self) -> Iterator[Models]:
        yield Models(self._state.pool, strict=self._state.settings.strict)
        # If tests run again to be counted, their fixtures wrap new copies, and two may not fit.
        self._state.pool.end_session()

    def fixture_for(self, item: pytest.Item) -> LLMPerf:
        return LLMPerf(self._recorder_for(item), strict=self._state.settings.strict)

    def finished(self, test_id: str) -> Finished:
        """Call it once all phases of the test have run."""
        finished = Finished(test_id, self._passed, count_later=self._passed and self._count_later)
        self._recorder = None
        self._state.end_test()
        return finished

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        # Here and not around the whole protocol, which a plugin may use to run a test several times.
        self._recorder, self._decision, self._passed = None, Decision(), True
        exclusive = grouping.marker_of(item).get("exclusive")
        exclusive = exclusive if isinstance(exclusive, bool) else None
        self._state.ask(Started(item.nodeid, item.location, self._state.timing_over, exclusive))
        self._state.test_began = connections.now(self._state.watch)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        if not selection.is_ours(item):
            return (yield)
        recorder = self._recorder_for(item)
        try:
            yield
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            ended = BodyEnded(raised=True, count_later=False, skipped=isinstance(error, pytest.skip.Exception))
            self._passed, self._decision = False, self._state.ask(ended)
            if self._decision.section:
                item.add_report_section("call", "llmperf", escape_commands(self._decision.section))
            raise
        self._decision = self._state.ask(
            BodyEnded(raised=False, count_later=recorder.count_later, undecided=recorder.undecided)
        )
        is_idle = not recorder.names and selection.marked_by_user(item)
        if failure := _MEASURED_NOTHING if is_idle else self._decision.failure:
            self._passed = False
            pytest.fail(escape_commands(failure), pytrace=False)
        if self._decision.inconclusive:
            pytest.skip(self._decision.inconclusive)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if call.excinfo and isinstance(error := call.excinfo.value, LlmperfError):
            error.args = (escape_commands(str(error)),)
        report = yield
        # On the report and not on the item, which may run again.
        if self._recorder is not None:
            report.user_properties.extend(self._decision.properties)
            if report.when == "call" and report.skipped and self._decision.inconclusive:
                report.longrepr = (
                    str(item.path),
                    (item.location[1] or 0) + 1,
                    escape_commands(self._decision.inconclusive),
                )
                setattr(report, selection.VERDICT, "inconclusive")
            crash = getattr(report.longrepr, "reprcrash", None)
            # Where the variable CI is set, pytest's short summary would print all of it a second time.
            if crash and (failure := escape_commands(self._decision.failure or "")) and failure in crash.message:
                crash.message = failure.partition("\n")[0]
            benchmark_rows.attach_parameters(item, report)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # A strict xfail fails a body that passed, which says nothing until the last process has been judged.
        is_open = self._decision.again or self._count_later or self._decision.inconclusive
        self._passed &= report.passed or (report.when == "call" and bool(is_open))

    @property
    def _count_later(self) -> bool:
        return self._recorder is not None and self._recorder.count_later

    def _recorder_for(self, item: pytest.Item) -> TestRecorder:
        if self._recorder is not None:
            return self._recorder
        marks = list(item.iter_markers(selection.MARKER))
        problem = "The llmperf marker takes only keywords. Write model=... for the model."
        if not any(mark.args for mark in marks):
            try:
                self._recorder = TestRecorder(self._state, item.nodeid, [mark.kwargs for mark in marks])
                return self._recorder
            except InputError as error:
                problem = str(error)
        pytest.fail(escape_commands(problem), pytrace=False)
