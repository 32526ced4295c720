"""One process of `llmperf ab` or `llmperf bisect`, which load this plugin with `-p`. It measures and reports."""

import gc
import os
import sys
from collections.abc import Generator
from pathlib import Path

import pytest
from msgspec.structs import replace

from pytest_llmperf.bisect.ab import protocol
from pytest_llmperf.bisect.ab.protocol import Ran, Request, Suite
from pytest_llmperf.machine import packages
from pytest_llmperf.plugin import grouping, selection
from pytest_llmperf.plugin.child.options import Quieted
from pytest_llmperf.plugin.configuration import read_settings
from pytest_llmperf.plugin.measuring import Measuring
from pytest_llmperf.runner.children.messages import Measured
from pytest_llmperf.store.documents import FORMAT

# Sides take turns, so more processes are worth more than more trials.
_BUDGET_S = 3.0


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    parser.addoption(protocol.FLAG, type=protocol.read_request)
    pluginmanager.register(Quieted())
    pluginmanager.register(Side(), selection.CHILD)


class Side:
    def __init__(self) -> None:
        self._errors: dict[str, str] = {}
        self._skips: dict[str, str] = {}
        self._failures: list[pytest.TestReport] = []
        self._measured = Measured()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self) -> Generator[None]:
        """Before pytest captures stdout, and before any of the user's code is imported."""
        self._answers = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        sys.dont_write_bytecode = not sys.pycache_prefix
        # A project that is run by `python -m pytest` counts on this.
        sys.path.append(str(Path.cwd()))
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        self._request: Request = config.getoption(protocol.FLAG)
        self._given = read_settings(config)
        # As a recording with no baseline, which counts the work in its last process.
        settings = replace(
            self._given,
            mode="accept",
            baselines=os.devnull,
            processes=1 if self._request.count_work else 2,
            budget_s=_BUDGET_S if self._given.budget_s is None else self._given.budget_s,
            in_process=False,
            check_limits=False,
        )
        self._measuring = Measuring(settings, lambda _: None, on_finished=self._note_measured)
        config.pluginmanager.register(self._measuring, selection.MEASURING)

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        if self._request.tests is None or not collection_path.is_file():
            return None
        names = {Path(test_id.partition("::")[0]).name for test_id in self._request.tests}
        return None if collection_path.name in names or "" in names else True

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            (self._skips if report.skipped else self._errors)[report.nodeid] = _why(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        wanted, given = self._request.tests, self._given
        items = {item.nodeid: item for item in session.items}
        ids = tuple(each for each in grouping.plan(session.items)["tests"] if wanted is None or each in wanted)
        found = packages.installed()
        self._send(Suite(FORMAT, given.root, given.baselines, ids, found, self._errors, self._skips, given.processes))
        if to_count := self._run_all([items[test_id] for test_id in ids]):
            self._measuring.end_timing(to_count.values())
            self._run_all(list(to_count))
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed:
            self._failures.append(report)

    def pytest_unconfigure(self) -> None:
        gc.freeze()  # Else the exit spends a second on the garbage of torch and transformers.

    def _run_all(self, items: list[pytest.Item]) -> dict[pytest.Item, Measured]:
        """Returns the tests whose work on a GPU is still to be counted."""
        to_count = {}
        for item, next_item in zip(items, [*items[1:], None], strict=False):
            self._failures = []
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=next_item)
            measurements = tuple((outcome.measurement, outcome.tolerances) for outcome in self._measured.outcomes)
            why, skipped = next(((_why(report), report.skipped) for report in self._failures), (None, False))
            self._send(Ran(item.nodeid, measurements, why, skipped))
            if self._measured.count_later:
                to_count[item] = self._measured
        return to_count

    def _note_measured(self, measured: Measured, _passed: bool) -> None:
        self._measured = measured

    def _send(self, answer: Suite | Ran) -> None:
        self._answers.write(protocol.line(answer))
        self._answers.flush()


def _why(report: pytest.CollectReport | pytest.TestReport) -> str:
    """In one line."""
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2]
    crash = getattr(report.longrepr, "reprcrash", None)
    lines = report.longreprtext.splitlines()
    errors = [line[1:].strip() for line in lines if line.startswith("E ")]
    return str(crash.message if crash else "".join((errors or lines)[-1:])).partition("\n")[0]
