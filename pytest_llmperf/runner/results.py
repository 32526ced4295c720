"""The outcomes of a run, and the files that it leaves. Only the user's own process writes."""

import os
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from pathlib import Path

from pytest_llmperf.machine.packages import digest
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Key, Packages, label
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner.attempt import TestEnded
from pytest_llmperf.runner.baselines import Baselines
from pytest_llmperf.runner.settings import Settings
from pytest_llmperf.store.last_runs import LastRuns
from pytest_llmperf.store.run_file import Run


class RunResults:
    def __init__(self, settings: Settings) -> None:
        self.outcomes: dict[Key, Outcome] = {}
        self.written: dict[Key, Path] = {}
        self.unwritten: dict[str, str] = {}
        """By test, why its baseline could not be written."""
        self.failed_tests: set[str] = set()
        self._settings, self._failed = settings, dict[str, bool]()
        self._environments: dict[str, Packages] = {}

    def add(self, ended: TestEnded) -> None:
        self._failed[ended.finished.id] = not (ended.finished.passed or ended.finished.skipped)
        for outcome in ended.outcomes:
            self.outcomes[outcome.key] = outcome
            # The last word counts, since a plugin may run a failed test again.
            (self.failed_tests.discard if ended.finished.passed else self.failed_tests.add)(outcome.id)
        if ended.outcomes:
            self._environments.setdefault(digest(ended.packages), ended.packages)

    def run(self) -> Run:
        try:
            baselines = os.path.relpath(self._settings.baselines, self._settings.root)
        except ValueError:  # On another drive.
            baselines = self._settings.baselines
        finished = datetime.now(timezone.utc).isoformat(timespec="seconds")
        failed, on_hosts = tuple(filter(self._failed.get, self._failed)), bool(self._settings.hosts)
        return Run(tuple(self.outcomes.values()), self._environments, baselines, finished, on_hosts, failed)

    def remember(self) -> None:
        if any(each.verdict != "unaffected" for each in self.outcomes.values()):
            LastRuns(Path(self._settings.root)).add(self.run())

    def update_baselines(self, baselines: Baselines, warn: Callable[[str], None]) -> None:
        for outcome in self._of_passed_tests():
            if baseline := baselines.to_record(outcome):
                if outcome.findings:
                    codes = ", ".join(finding.code for finding in outcome.findings)
                    warn(f"warning: {label(outcome.key)} is being recorded with a setup that wastes time ({codes})")
                try:
                    self.written[outcome.key] = baselines.store.save(
                        baseline, self._environments[str(baseline.environment)]
                    )
                except InputError as error:
                    self.unwritten[outcome.id] = str(error)

    def _of_passed_tests(self) -> Iterator[Outcome]:
        return (outcome for outcome in self.outcomes.values() if outcome.id not in self.failed_tests)
