"""Giving a worker's reports and warnings to this pytest's hooks, as if the test had run here."""

import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import pytest

from pytest_llmperf.plugin import selection
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.report import exports
from pytest_llmperf.report.workflow_commands import escape_commands
from pytest_llmperf.runner.messages import Finished, Location


def finished(config: pytest.Config, event: Finished) -> None:
    if event.lost or event.location is None:
        _lost(config, event)
        return
    _log(config, event.id, event.location, (_report(config, data) for data in event.reports))
    for data in event.warnings:
        config.hook.pytest_warning_recorded.call_historic(
            kwargs={"warning_message": _warning(**data), "when": "runtest", "nodeid": event.id, "location": None}
        )


def unaffected(config: pytest.Config, outcomes: Sequence[Outcome], location: Location | None) -> None:
    test_id, properties = outcomes[0].id, [pair for each in outcomes for pair in exports.junit_properties(each)]
    location = _or_guessed(location, test_id)
    why = str(config.rootpath / location[0]), (location[1] or 0) + 1, f"unaffected: {outcomes[0].message}"
    call = pytest.TestReport(test_id, location, {}, "skipped", why, "call", user_properties=properties)
    setattr(call, selection.VERDICT, "unaffected")
    _log_call(config, call)


def _lost(config: pytest.Config, event: Finished) -> None:
    location, why = _or_guessed(event.location, event.id), event.why and escape_commands(event.why)
    _log_call(config, pytest.TestReport(event.id, location, {}, "failed" if why else "passed", why, "call"))


def _or_guessed(location: Location | None, test_id: str) -> Location:
    path, _, name = test_id.partition("::")
    return location or (path, None, name)


def _log_call(config: pytest.Config, call: pytest.TestReport) -> None:
    """Adds a passed setup and teardown, which JUnit and other plugins expect."""

    def passed(when: Literal["setup", "teardown"]) -> pytest.TestReport:
        return pytest.TestReport(
            call.nodeid, call.location, {}, "passed", None, when, user_properties=call.user_properties
        )

    _log(config, call.nodeid, call.location, [passed("setup"), call, passed("teardown")])


def _log(config: pytest.Config, test_id: str, location: Location, reports: Iterable[pytest.TestReport]) -> None:
    config.hook.pytest_runtest_logstart(nodeid=test_id, location=location)
    for report in reports:
        config.hook.pytest_runtest_logreport(report=report)
    config.hook.pytest_runtest_logfinish(nodeid=test_id, location=location)


def _report(config: pytest.Config, data: dict[str, Any]) -> pytest.TestReport:
    """JSON turned the tuples into lists, and pytest knows a skip's reason by its being a tuple."""
    tuples = {name: tuple(data[name]) for name in ("location", "longrepr") if isinstance(data[name], list)}
    pairs = {name: list(map(tuple, data[name])) for name in ("sections", "user_properties")}
    report: pytest.TestReport = config.hook.pytest_report_from_serializable(config=config, data=data | tuples | pairs)
    return report


def _warning(text: str, module: str, category: str, filename: str, lineno: int) -> warnings.WarningMessage:
    # Importing the category's module could import an engine into this process.
    kind = getattr(sys.modules.get(module), category, None) or type(category, (Warning,), {"__module__": module})
    return warnings.WarningMessage(text, kind, filename, lineno)
