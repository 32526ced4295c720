"""`--llmperf-changed`: which tests no change can have affected, and what each run leaves behind to tell."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace as replace_field
from functools import cached_property
from pathlib import Path

import pytest
from msgspec.structs import replace

from pytest_llmperf.environments.distributions import OURS
from pytest_llmperf.machine import nvml, packages, source
from pytest_llmperf.machine.identity import identify
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.footprint import Footprint, Trace
from pytest_llmperf.records.measurement import Machine, Measurement
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner.attempt import TestEnded
from pytest_llmperf.runner.baselines import Baselines
from pytest_llmperf.runner.footprints.making import Footprints
from pytest_llmperf.runner.footprints.surroundings import Surroundings
from pytest_llmperf.runner.settings import Settings
from pytest_llmperf.store.passes import LastEnd, Passes

_PYTESTS_SECTIONS = re.compile(rb"(?ms)^\[[^\n]*pytest.*?(?=^\[\w|\Z)")
_OPTION = re.compile(rb"""["'](--[a-z][\w-]*)["']""")


class Unaffected:
    def __init__(self, config: pytest.Config, settings: Settings, baselines: Baselines) -> None:
        self._config, self._settings, self._baselines = config, settings, baselines
        self._passes, self._inherited = Passes(Path(settings.root)), dict(os.environ)
        self._ended: list[tuple[str, LastEnd]] = []

    def outcomes(self, test_id: str) -> list[Outcome]:
        """An `unaffected` outcome for each of the test's measurements, or none if the test must run."""
        recorded, last = self._baselines.of_test(test_id, self._machine), self._passes.find(test_id)
        last = last if last and last.against == self._against(test_id) else LastEnd("")
        names, holds = dict.fromkeys(each.name for each in recorded), self._surroundings.holds
        of_baselines = [each.source and each.source.footprint for each in recorded]
        if not recorded or last.has_failed:
            return []
        if last.footprint and last.tolerances == ascii(self._settings.tolerances) and holds(last.footprint):
            reason, message = "as_last_pass", "Nothing that this test depends on has changed since it last passed."
        elif all(each and each.measurements == len(names) and holds(each) for each in of_baselines):
            reason, message = "as_baseline", "Nothing that this test depends on has changed since its baseline."
        else:
            return []
        return [
            Outcome(
                id=test_id,
                name=name,
                verdict="unaffected",
                reason=reason,
                message=message,
                metrics={},
                tolerances={},
                measurement=Measurement(id=test_id, name=name, machine=self._machine),
            )
            for name in names
        ]

    def note(self, ended: TestEnded, traces: Sequence[Trace]) -> TestEnded:
        """Notes how a test ended, and returns that end with the test's footprint in each outcome."""
        self._footprints.add(traces)
        finished, outcomes = ended.finished, ended.outcomes
        footprint = self._footprint(finished.id, outcomes) if outcomes and ended.is_whole else None
        green = ("pass", "improved", *(("new", "stale") if self._settings.update else ()))
        has_passed = finished.passed and all(each.verdict in green for each in outcomes)
        has_failed = not (finished.passed or finished.skipped)
        end = LastEnd("", footprint if has_passed else None, ascii(self._settings.tolerances), has_failed)
        self._ended += [(finished.id, end)] if has_passed or has_failed else []
        return replace_field(ended, outcomes=[_with(footprint, each) for each in outcomes]) if footprint else ended

    def remember(self) -> None:
        """Call it after the baselines are written. It ignores errors, so that a read-only checkout can be checked."""
        with suppress(InputError):
            for test_id, end in self._ended:
                self._passes.save(test_id, replace(end, against=self._against(test_id)))

    def _footprint(self, test_id: str, outcomes: Sequence[Outcome]) -> Footprint | None:
        setups = (each.measurement.setup for each in outcomes)
        if any(each and each.server in ("local", "remote") for each in setups):
            return None
        times_imports = any("import_s" in each.tolerances for each in outcomes)
        found = self._footprints.of(test_id, with_whole_files=times_imports)
        return found and replace(found, measurements=len(outcomes))

    def _against(self, test_id: str) -> str:
        digests = [source.digest(each) for each in sorted(self._baselines.store.of_test(test_id))]
        return source.digest_of(ascii(digests).encode())

    @cached_property
    def _machine(self) -> Machine:
        return identify(self._settings.machine)

    @cached_property
    def _footprints(self) -> Footprints:
        return Footprints(self._surroundings)

    @cached_property
    def _surroundings(self) -> Surroundings:
        bearing = self._machine, nvml.driver_version(), packages.installed().get(OURS), _of_pytest(self._config)
        return Surroundings(Path(self._settings.root), Path(self._settings.baselines), bearing, self._inherited)


def _with(footprint: Footprint, outcome: Outcome) -> Outcome:
    """No path of this machine is committed. Without those, a footprint can only say which functions ran."""
    if any(map(os.path.isabs, [*footprint.files, *footprint.code])):
        code = {place: each for place, each in footprint.code.items() if not Path(place).is_absolute()}
        footprint = Footprint(code=code, exact="", listing="", reach="")
    run = outcome.measurement
    return replace(outcome, measurement=replace(run, source=run.source and replace(run.source, footprint=footprint)))


def _of_pytest(config: pytest.Config) -> object:
    """pytest's settings, and the options that the project has added to it."""
    text = config.inipath.read_bytes().replace(b"\r\n", b"\n") if config.inipath else b""
    files = (getattr(each, "__file__", None) or "" for each in config.pluginmanager.get_plugins())
    own = (Path(each) for each in files if each.endswith("conftest.py"))
    added = {os.fsdecode(name) for each in own for name in _OPTION.findall(each.read_bytes())}
    options = {name: config.getoption(name, None) for name in (*sorted(added), "override_ini")}
    given = {name: value for name, value in options.items() if value and not name.startswith("--llmperf")}
    return [each.strip() for each in _PYTESTS_SECTIONS.findall(text)] or text, given
