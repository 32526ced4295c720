"""What pytest reported of our tests: where each is, how it failed, and why it was skipped."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_llmperf.plugin import selection
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.report import github
from pytest_llmperf.report.explanation import headline
from pytest_llmperf.report.lines import printable
from pytest_llmperf.report.workflow_commands import escape_commands

_LETTERS = {"inconclusive": "?", "unaffected": "u"}


class OurReports:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.skip_reasons: Counter[str] = Counter()
        self._ordinary: set[str] = set()
        self._places: dict[str, tuple[Path, int | None]] = {}
        self._failed: dict[str, pytest.TestReport] = {}

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._ordinary = {item.nodeid for item in session.items if not selection.is_ours(item)}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # Under xdist nothing is collected here, and the workers run only ordinary tests.
        if report.nodeid in self._ordinary or hasattr(report, "node"):
            return
        path, index, _ = report.location
        self._places[report.nodeid] = self._config.rootpath / path, None if index is None else index + 1
        if report.failed:
            self._failed.setdefault(report.nodeid, report)
        elif isinstance(report.longrepr, tuple) and not hasattr(report, selection.VERDICT):
            self.skip_reasons[report.longrepr[2].removeprefix("Skipped: ")] += 1

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(
        self, report: pytest.TestReport
    ) -> tuple[str, str, tuple[str, dict[str, bool]]] | None:
        verdict = getattr(report, selection.VERDICT, None)
        return (verdict, _LETTERS[verdict], (verdict.upper(), {"yellow": True})) if verdict else None

    def failure_on_screen(self, test_id: str) -> str:
        """What pytest's own section of failures shows of a test."""
        report, option = self._failed.get(test_id), self._config.getoption
        if report is None or option("tbstyle") in ("no", "line") or option("no_summary"):
            return ""
        sections = [text for _, text in report.sections] if option("showcapture") == "all" else []
        return "\n".join([report.longreprtext, *sections])

    def for_github(self, outcomes: Sequence[Outcome]) -> dict[str, github.PytestResult]:
        failures = {test_id: _message(report) for test_id, report in self._failed.items()}
        for outcome in outcomes:
            told = escape_commands(printable(headline(outcome)))
            if outcome.verdict == "invalid" or told in failures.get(outcome.id, ""):
                failures.pop(outcome.id, None)
        return {
            test_id: github.PytestResult(path, line, test_id in self._failed, failures.get(test_id))
            for test_id, (path, line) in self._places.items()
        }


def _message(report: pytest.TestReport) -> str:
    """Without the traceback."""
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message) if crash else report.longreprtext
