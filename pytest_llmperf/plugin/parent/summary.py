"""The end of a run in the user's own pytest: the files that it leaves, the terminal's summary and GitHub's."""

from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import Any

import pytest
from msgspec.structs import replace

from pytest_llmperf.judge.outcomes import idle_gates
from pytest_llmperf.machine.text_files import shown
from pytest_llmperf.plugin import selection
from pytest_llmperf.plugin.configuration import read_shard
from pytest_llmperf.plugin.parent import sharding
from pytest_llmperf.plugin.parent.our_reports import OurReports
from pytest_llmperf.plugin.parent.terminal import say
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Key, label
from pytest_llmperf.records.units import counted
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.report import advice, details, github, recording, table
from pytest_llmperf.report.explanation import evidence, explain, headline, remarks
from pytest_llmperf.report.lines import block, printable
from pytest_llmperf.report.workflow_commands import escape_commands
from pytest_llmperf.runner.baselines import Baselines
from pytest_llmperf.runner.results import RunResults
from pytest_llmperf.runner.settings import Settings
from pytest_llmperf.store import run_file

_COLOURS = {"": "bold", "pass": "green", "improved": "green", "new": "yellow", "inconclusive": "yellow"}


class Summary:
    def __init__(
        self,
        config: pytest.Config,
        settings: Settings,
        baselines: Baselines,
        results: RunResults,
        json_path: Path | None,
    ) -> None:
        self._config = config
        self._baselines, self._settings = baselines, settings
        self._results = results
        self._json_path = json_path
        self._errors: list[str] = []
        self._complete = False
        self._verbose = config.getoption("verbose", 0) > 0
        self._reports = OurReports(config)
        config.pluginmanager.register(self._reports, "llmperf-reports")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        """An interrupted run writes nothing. One that `-x` ended keeps what it finished."""
        try:
            self._baselines.prepare([item.nodeid for item in filter(selection.is_ours, session.items)])
            result = yield
        except InputError as error:
            raise pytest.UsageError(str(error)) from None
        except session.Failed:
            self._finish(session)
            raise
        self._finish(session)
        return result

    def pytest_sessionfinish(self) -> None:
        if not self._complete:
            return
        outcomes, lines = list(self._results.outcomes.values()), [""]
        github.publish(
            outcomes,
            tests=self._reports.for_github(outcomes),
            describe=self._describe,
            recorded=self._results.written,
            root=self._config.rootpath,
            write_line=lines.append,
        )
        # A command has to start its line, and pytest's line of progress may be unfinished.
        if lines[1:]:
            terminal: Any = self._config.pluginmanager.get_plugin("terminalreporter")
            (terminal.write_line if terminal else print)("\n".join(lines))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        outcomes = list(self._results.outcomes.values())
        if not (outcomes or self._complete):
            return

        def line(text: str, **markup: bool) -> None:
            terminalreporter.line(escape_commands(text), **markup)

        terminalreporter.section("llmperf")
        width = self._config.get_terminal_writer().fullwidth
        measured = [each for each in outcomes if each.verdict != "unaffected"]
        for text, verdict in table.summary(measured, width) if measured else [("Nothing was measured.", "")]:
            line(text, **{_COLOURS.get(verdict, "red"): True})
        if left_out := len(outcomes) - len(measured):
            line(f"No change can have affected {counted(left_out, 'measurement')}.")
        for text in details.lines(outcomes, width, verbose=self._verbose):
            line(text)
        self._spell_out(line)
        # pytest hides these unless it is asked, and a missing engine would look like a green run.
        for reason, count in self._reports.skip_reasons.items():
            line(f"\n{counted(count, 'test')} skipped: {printable(reason)}", yellow=True)
        for path in self._baselines.merged:
            line(f"\nResolved the merge conflict in {shown(path)}.")
        if self._results.written or self._baselines.merged:
            line(f"\nCommit the changes under {shown(Path(self._settings.baselines))}.")
        for error in self._errors:
            line(error, red=True)

    def _finish(self, session: pytest.Session) -> None:
        self._complete = True
        steps: list[Callable[[], None]] = []
        if self._settings.update:
            steps.append(lambda: self._results.update_baselines(self._baselines, partial(say, self._config)))
        if path := self._json_path:
            steps.append(lambda: run_file.write(path, self._results.run()))
        for step in steps:
            try:
                step()
            except InputError as error:
                self._errors.append(str(error))
        for test_id, why in self._results.unwritten.items():
            location = test_id.partition("::")[0], None, test_id.partition("::")[2]
            report = pytest.TestReport(test_id, location, {}, "failed", why, "teardown")
            self._config.hook.pytest_runtest_logreport(report=report)
        if self._settings.strict and not (self._results.outcomes or sharding.is_spare(self._config)):
            self._errors.append("--llmperf-strict fails a run that measured nothing. Check which tests are selected.")
        if self._config.getoption("llmperf_tolerance") and not read_shard(self._config):
            self._errors += filter(None, [idle_gates(self._settings.tolerances[0], [*self._results.outcomes.values()])])
        session.testsfailed += len(self._errors)
        try:
            self._results.remember()
        except InputError as error:  # A read-only checkout can still be checked.
            self._errors.append(f"This run could not be saved for `llmperf accept`. {error}")

    def _spell_out(self, line: Callable[..., None]) -> None:
        together = self._plainly_new()
        for key, outcome in self._results.outcomes.items():
            if key not in together and (text := self._remarks(outcome)):
                line(f"\n{printable(label(key))}", bold=True)
                line(text)
        if together:
            first = next(iter(together.values()))
            heading = f"{len(together):,} measurements are new ({first.reason}): {first.message}"
            line("\n" + block(heading, [("next", advice.record(self._settings))]))
        if way_out := advice.if_meant(self._results.outcomes.values(), self._settings):
            line(f"\n{way_out}")

    def _plainly_new(self) -> dict[Key, Outcome]:
        """The measurements without a baseline that would each print the same advice, if there are several."""
        found = {
            key: outcome
            for key, outcome in self._results.outcomes.items()
            if outcome.reason == "no_baseline" and not any(evidence(outcome))
        }
        return found if len(found) > 1 and not self._settings.update else {}

    def _remarks(self, outcome: Outcome) -> str:
        """What neither the table nor pytest's section of failures has said."""
        if outcome.key in self._results.written or self._why_unrecorded(outcome):
            return self._describe(outcome)
        said = outcome.message.partition("\n")[0] if outcome.verdict == "invalid" else headline(outcome)
        is_told = escape_commands(printable(said)) in self._reports.failure_on_screen(outcome.id)
        return "" if is_told else remarks(outcome, self._settings, verbose=self._verbose)

    def _describe(self, outcome: Outcome) -> str:
        if path := self._results.written.get(outcome.key):
            return recording.describe(outcome, path, verbose=self._verbose)
        if why := self._why_unrecorded(outcome):
            outcome = replace(outcome, notes=(*outcome.notes, f"Not recorded, because {why}."))
        return explain(outcome, self._settings, verbose=self._verbose)

    def _why_unrecorded(self, outcome: Outcome) -> str | None:
        if not (self._settings.update and outcome.verdict in ("new", "stale", "improved")):
            return None
        if outcome.id in self._results.unwritten:
            return "its file could not be written"
        return "the test did not pass" if outcome.id in self._results.failed_tests else "the run did not finish"
