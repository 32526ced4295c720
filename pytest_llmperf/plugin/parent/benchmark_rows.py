"""Our timings as rows of pytest-benchmark. All that relies on its private parts is in this file.

Its public hook for changing the saved JSON runs only after a native benchmark. So rows join its session just before
that finishes, which also puts them in its table and its comparison.
"""

import reprlib
import warnings
from collections.abc import Generator, Iterator
from importlib import import_module
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import pytest

from pytest_llmperf.records.formulas import decode_speed
from pytest_llmperf.records.verdicts import Outcome

if TYPE_CHECKING:  # A worker imports this file too, and judges nothing.
    from pytest_llmperf.runner.results import RunResults

_OPTIONS = ("json", "save", "autosave", "compare", "histogram")
_PARAMETERS = "llmperf_parameters"
_FIRST_WAIT = {"call": "call", "load": "request under load"}


def asked_for(config: pytest.Config) -> bool:
    return any(config.getoption(f"benchmark_{name}", None) for name in _OPTIONS)


def attach_parameters(item: pytest.Item, report: pytest.TestReport) -> None:
    """As plain data, which travels with the report: under xdist the parent has collected no test to ask."""
    if call := getattr(item, "callspec", None):
        plain = (bool, int, float, str, type(None))
        values = {name: each if type(each) in plain else reprlib.repr(each) for name, each in call.params.items()}
        setattr(report, _PARAMETERS, {"param": call.id, "params": values})


class BenchmarkRows:
    def __init__(self, results: "RunResults") -> None:
        self._results = results
        self._parameters: dict[str, dict[str, Any]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, _PARAMETERS):
            self._parameters[report.nodeid] = getattr(report, _PARAMETERS)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        config: Any = session.config
        try:
            rows = [row for outcome in self._results.outcomes.values() for row in self._rows(outcome)]
            config._benchmarksession.benchmarks.extend(rows)
        except Exception as error:
            text = f"The llmperf rows are missing from pytest-benchmark's output ({error!r}). They work with 5.3.1."
            # Recorded and not raised, since -W error would turn a run whose verdicts stand into a crash.
            warning = warnings.WarningMessage(text, pytest.PytestWarning, __file__, 0)
            config.hook.pytest_warning_recorded.call_historic(
                kwargs={"warning_message": warning, "when": "runtest", "nodeid": "", "location": None}
            )
        return (yield)

    def _rows(self, outcome: Outcome) -> Iterator[Any]:
        for group, times_s in _times_s(outcome).items():
            suffix = f" ({group})" if outcome.name is None else f" ({outcome.name}, {group})"
            path, _, test = outcome.id.partition("::")
            function, bracket, parameters = (test or path).partition("[")
            fixture = SimpleNamespace(
                name=function.rpartition("::")[2] + bracket + parameters + suffix,
                fullname=outcome.id + suffix,
                group=f"llmperf: {group}",
                **self._parameters.get(outcome.id, {"param": None, "params": None}),
                extra_info={"verdict": outcome.verdict},
                cprofile_stats=None,
                has_error=False,
            )
            row = import_module("pytest_benchmark.stats").Metadata(fixture, iterations=1, options={})
            for time_s in times_s:
                row.update(time_s)
            # What would break while it saves must break here, where the native benchmarks do not go with it.
            if not row.has_error and row.as_dict():
                yield row


def _times_s(outcome: Outcome) -> dict[str, list[float]]:
    """By group, with a round for each trial. A sweep gives its two ends."""
    processes = outcome.measurement.processes if outcome.verdict != "invalid" else ()
    trials = [(process, trial) for process in processes for trial in process.trials]
    depths = sorted(trial.depth for _, trial in trials if trial.depth is not None)
    first_wait = _FIRST_WAIT.get(str(outcome.measurement.kind), "first token")
    times: dict[str, list[float]] = {}
    for process, trial in trials:
        if not depths:
            times.setdefault(first_wait, []).append(trial.waits_us[0] / 1e6)
        elif trial.depth not in (depths[0], depths[-1]):
            continue
        if speed := decode_speed(process, trial):
            times.setdefault("time per token" + (f" at depth {trial.depth}" if depths else ""), []).append(1 / speed)
    return times
