"""A worker's hooks: it says what it has collected, runs the tests of its job, and sends their reports."""

import gc
import io
import os
import sys
import warnings
from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import Any

import pytest
from msgspec.structs import replace

from pytest_llmperf.backends.pool import Pool
from pytest_llmperf.backends.pytorch import devices
from pytest_llmperf.machine import import_time, packages
from pytest_llmperf.machine.inputs.tracing import Tracing
from pytest_llmperf.machine.inputs.watching import Watch
from pytest_llmperf.plugin import grouping, selection
from pytest_llmperf.plugin.configuration import read_hosts, read_settings, read_shard
from pytest_llmperf.plugin.measuring import Measuring
from pytest_llmperf.plugin.parent.sharding import Sharding
from pytest_llmperf.plugin.timing import WorkerState
from pytest_llmperf.plugin.worker import imports, link
from pytest_llmperf.plugin.worker.asking import Asking
from pytest_llmperf.plugin.worker.confiding import Confiding
from pytest_llmperf.records.scrubbing import scrub
from pytest_llmperf.runner.messages import NEXT_TEST, Finished, Notice, Suite


class WorkerHooks:
    def __init__(self) -> None:
        self._collected: list[pytest.Item] = []
        self._collectors: list[pytest.CollectReport] = []
        self._reports: list[pytest.TestReport] = []
        self._warnings: list[dict[str, Any]] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        """Before pytest captures stdout, and before any conftest.py is imported."""
        self._link = link.connect(behind_a_command=early_config.known_args_namespace.llmperf_behind_a_command)
        inherited = dict(os.environ)
        self._hosts = read_hosts(early_config)  # Before they are reset.
        self._link.wait_for_tests()
        self.job = self._link.job
        self._watch = Watch(early_config.rootpath, inherited, whole_tree=True)
        import_time.start()
        self._relay = imports.Relay(self._link.tell)
        if self.job.leads and self.job.has_siblings:
            self._relay.start()
        early_config.add_cleanup(self._watch.close)
        self._files = {Path(test_id.partition("::")[0]).name for test_id in self.job.tests}
        early_config.add_cleanup(link.end_soon)
        early_config.add_cleanup(gc.freeze)  # Else the exit spends a second on the garbage of torch and transformers.
        return (yield)

    @pytest.hookimpl(specname="pytest_load_initial_conftests", tryfirst=True)
    def pytest_keep_file_numbers(self) -> None:
        """A worker captures only Python's streams. Under pytest's usual capture they have numbers, which code uses."""
        for number, stream in enumerate((sys.stdout, sys.stderr), start=1):
            if isinstance(getattr(stream, "buffer", None), io.BytesIO):
                vars(stream)["fileno"] = partial(int, number)

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        if self.job.seed is not None and hasattr(config.option, "randomly_seed"):
            config.option.randomly_seed = self.job.seed
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        register = config.pluginmanager.register
        self._settings = replace(read_settings(config), in_process=False, against=(), hosts=self._hosts)
        register(Confiding(self._link))
        register(asking := Asking(self._link, self._watch, self._relay))
        pool = Pool(lambda text: self._link.tell(Notice(text)))
        state = WorkerState(self._settings, self.job, asking.ask, pool, self._watch)
        register(measuring := Measuring(state), selection.MEASURING)
        self._state, self._measuring = state, measuring
        self._tracing = Tracing(self._watch, Path(self._settings.baselines))
        if self.job.survey and (shard := read_shard(config)):
            register(Sharding(config, *shard))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool | None:
        if self.job.tests and self.job.sys_path is None and "" not in self._files:
            # The user's arguments may name a file or a test that another commit lacks.
            files = dict.fromkeys(session.config.rootpath / each.partition("::")[0] for each in self.job.tests)
            session.config.args = [str(file) for file in files if file.exists()]
        return None if self.job.tests or self.job.survey else True

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """Importing the other test modules takes time, and may load models. A test outside the rootdir has no file."""
        wanted = self.job.survey or self._files & {collection_path.name, ""} or not collection_path.is_file()
        return None if wanted else True

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collected.append(item)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._collectors.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._state.ask(self._suite(session))
        ours = {item.nodeid: item for item in session.items if selection.is_ours(item)}
        if to_count := self._run_all([ours[test_id] for test_id in self.job.tests if test_id in ours]):
            self._state.timing_over = True
            self._run_all(to_count)
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None]:
        self._link.may_interrupt = False
        try:
            return (yield)
        finally:
            self._link.may_interrupt = True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None]:
        self._link.may_interrupt = False
        try:
            return (yield)
        except Exception as error:
            self._link.tell(Notice(f"warning: a hook raised {scrub(repr(error))} as the measuring process ended"))
            raise

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        """pytest would show it in the terminal, which nobody reads."""
        ours = [each for each in excinfo.traceback if not {"_pytest", "pluggy"} & set(Path(each.path).parts)][-5:]
        lines = [*(f"{each.path}:{each.lineno + 1}: in {each.name}" for each in ours), excinfo.exconly(), ""]
        os.write(2, "\n".join(lines).encode(errors="replace"))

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

    def _suite(self, session: pytest.Session) -> Suite:
        partial = {report.nodeid.partition("::")[0] for report in self._collectors if not report.passed}
        is_whole = not any("::" in each for each in session.config.args)
        seed = session.config.getoption("randomly_seed", None)
        plan = grouping.plan(session.items)
        return Suite(
            self._settings,
            packages.installed(),
            tests=tuple(grouping.tests_of(plan)),
            collected=tuple(item.nodeid for item in self._collected),
            parameters={} if any("[" in each for each in session.config.args) else _parameters(self._collected),
            complete=tuple(report.nodeid for report in self._collectors if report.nodeid not in partial and is_whole),
            errors={report.nodeid: self._why(report) for report in self._collectors if report.failed},
            skips={report.nodeid: _why(report) for report in self._collectors if report.skipped},
            seed=seed if isinstance(seed, int) else None,
            by_model=tuple(map(tuple, plan["by_model"])),
        )

    def _run_all(self, items: list[pytest.Item]) -> list[pytest.Item]:
        """Returns the tests that are not finished until their work is counted."""
        to_count: list[pytest.Item] = []
        for item, next_item in zip(items, [*items[1:], None], strict=False):
            self._reports, self._warnings = [], []
            os.write(2, NEXT_TEST.encode())
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=next_item or next(iter(to_count), None))
            self._state.ask(finished := self._finished(item))
            to_count += [item] if finished.count_later else []
            if finished.leaves:
                return []
        return to_count

    def _finished(self, item: pytest.Item) -> Finished:
        hook, first = item.config.hook, next((report for report in self._reports if not report.passed), None)
        names = getattr(item, "originalname", item.name), *getattr(item, "fixturenames", ())
        return replace(
            self._measuring.finished(item.nodeid),
            location=item.location,
            reports=tuple(
                hook.pytest_report_to_serializable(config=item.config, report=each) for each in self._reports
            ),
            warnings=tuple(self._warnings),
            why=first and self._why(first),
            skipped=bool(first and first.skipped),
            leaves=bool(first and devices.broken()),
            trace=self._tracing.of_test(item.nodeid, names, self._state.test_began) if self.job.traces else None,
        )

    def _why(self, report: pytest.CollectReport | pytest.TestReport) -> str:
        """What an old side was refused comes first, since the error that follows from it may not name the path."""
        refused = self._watch.noted("refused", "read only") if report.failed else []
        why = _why(report)
        return "\n".join([*(f"It may not {each}" for each in refused[:1] if each not in why), why])


def _parameters(items: list[pytest.Item]) -> dict[str, tuple[str, ...]]:
    return {
        item.nodeid.partition("[")[0]: tuple(getattr(getattr(item, "callspec", None), "params", ())) for item in items
    }


def _why(report: pytest.CollectReport | pytest.TestReport) -> str:
    """Without the traceback."""
    if isinstance(report.longrepr, tuple):
        return scrub(report.longrepr[2])
    crash, lines = getattr(report.longrepr, "reprcrash", None), report.longreprtext.splitlines()
    errors = [line[1:].strip() for line in lines if line.startswith("E ")]
    return scrub(str(crash.message if crash else "".join((errors or lines)[-1:])))
