"""The two jobs of a child pytest: running the tests that it was given, or surveying the suite."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from pytest_llmperf.backends.pytorch import devices
from pytest_llmperf.plugin import selection
from pytest_llmperf.plugin.configuration import read_settings
from pytest_llmperf.plugin.measuring import Measuring
from pytest_llmperf.runner.children import messages
from pytest_llmperf.runner.children.messages import (
    NEXT_TEST,
    Collected,
    Finished,
    Job,
    Lost,
    Measured,
    Message,
    Progress,
    Started,
)
from pytest_llmperf.runner.settings import Settings

_NOT_COLLECTED = (
    "A fresh process did not collect this test. Its id must be the same in every process: "
    "look for parameters that come from a set, a clock or a random number."
)


class Runner:
    __name__ = selection.CHILD

    def __init__(self, job: Job, settings: Settings, send: Callable[[Message], None]) -> None:
        self._job = job
        self._files = set(job.tests.values())
        self._send = send
        self._measuring = Measuring(
            settings,
            lambda text: send(Progress(text)),
            on_finished=self._note_measured,
            earlier=(each for packed in job.earlier.values() for each in messages.unpack(packed)),
            last_round=job.last_round,
        )
        self._collection_errors: list[str] = []
        self._reports: list[pytest.TestReport] = []
        self._warnings: list[dict[str, Any]] = []
        self._measured, self._passed = Measured(), False

    def pytest_configure(self, config: pytest.Config) -> None:
        config.pluginmanager.register(self._measuring, selection.MEASURING)

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """Importing the other test modules takes time, and may load models."""
        return True if collection_path.is_file() and str(collection_path) not in self._files else None

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._collection_errors.append(report.longreprtext)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        collected = {item.nodeid: item for item in session.items}
        for test_id in self._job.tests.keys() - collected.keys():
            self._send(Lost(test_id, "\n".join([_NOT_COLLECTED, *self._collection_errors])))
        items = [collected[test_id] for test_id in self._job.tests if test_id in collected]
        if to_count := self._run_all(items):
            self._measuring.end_timing(to_count.values())
            self._run_all(list(to_count))
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        """The parent has seen those of its own start-up and collection."""
        if when == "runtest":
            category = warning_message.category
            self._warnings.append(
                {
                    "text": str(warning_message.message),
                    "module": category.__module__,
                    "category": category.__name__,
                    "filename": warning_message.filename,
                    "lineno": warning_message.lineno,
                }
            )

    def _run_all(self, items: list[pytest.Item]) -> dict[pytest.Item, Measured]:
        """Returns the tests that are not finished until their work is counted."""
        to_count: dict[pytest.Item, Measured] = {}
        for item, next_item in zip(items, [*items[1:], None], strict=False):
            self._run(item, next_item or next(iter(to_count), None))
            if self._passed and self._measured.count_later:
                to_count[item] = self._measured
                continue
            self._report(item)
            if not self._passed and devices.broken():
                return {}  # The parent starts a new process for the rest.
        return to_count

    def _run(self, item: pytest.Item, next_item: pytest.Item | None) -> None:
        self._reports, self._warnings = [], []
        os.write(2, NEXT_TEST.encode())
        self._send(Started(item.nodeid, item.location))
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=next_item)

    def _report(self, item: pytest.Item) -> None:
        hook = item.config.hook
        reports = [hook.pytest_report_to_serializable(config=item.config, report=each) for each in self._reports]
        failure = "\n".join(each.longreprtext for each in self._reports if not each.passed)
        self._send(Finished(item.nodeid, item.location, reports, self._warnings, self._passed, self._measured, failure))

    def _note_measured(self, measured: Measured, passed: bool) -> None:
        self._measured, self._passed = measured, passed


class Surveyor:
    __name__ = selection.CHILD

    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send = send
        self._ids: list[str] = []
        self._emptied: list[str] = []
        self._collectors: list[pytest.CollectReport] = []

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._ids.append(item.nodeid)
        # pytest stands a placeholder in for an empty list of parameters. Its id differs between releases.
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        if any(type(value).__name__ == "NotSetType" for value in parameters.values()):
            self._emptied.append(item.nodeid.partition("[")[0])

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._collectors.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        settings = read_settings(session.config)
        errors = [report.nodeid for report in self._collectors if report.failed]
        partial = {report.nodeid.partition("::")[0] for report in self._collectors if not report.passed}
        complete = [report.nodeid for report in self._collectors if report.nodeid not in partial]
        self._send(
            Collected(settings.root, settings.machine, settings.baselines, self._ids, self._emptied, complete, errors)
        )
        return True
