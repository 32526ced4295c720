"""The sides that stand for baselines, and telling whether they are what was recorded."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_llmperf.environments import checkouts
from pytest_llmperf.environments.rebuilding import Built, Wanted
from pytest_llmperf.environments.recorded_code import commit_of_baseline
from pytest_llmperf.explain import settings
from pytest_llmperf.machine import source
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Measurement, Packages, Source
from pytest_llmperf.records.phases import grown_counts
from pytest_llmperf.records.units import some
from pytest_llmperf.records.work import PHASES
from pytest_llmperf.runner.hosts.host import Host
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.store.baseline_file import Baseline
from pytest_llmperf.store.baseline_folder import Store
from pytest_llmperf.verdict.interference import cpu_share

# Work that is on our own CPU for less than this share of its time, and uses a socket, is partly done by a server.
_OWN_WORK = 0.9
_RECORD_AGAIN = "If you trust the code as it is, `llmperf accept` makes it the baseline."


@dataclass(frozen=True)
class Rebuilt:
    side: Side
    baseline: Baseline
    built: Built

    @property
    def name(self) -> str:
        checkout = self.built.code.checkout
        return f"baseline at {checkout.commit[:8]}" if checkout else "baseline"

    def is_repeated_by(self, run: Measurement) -> bool:
        """Whether pairs would compare the run with itself, and so pass whatever made it slower."""
        return self.built.is_todays and not self.built.unchecked and self.baseline.machine == run.machine

    def shared_changes(self, new: Measurement, old: Measurement | None) -> Iterator[str]:
        """What both sides have and the baseline had not, so that no pair can show what it costs.

        Before any pair has run, `old` is `None`.
        """
        baseline, seen = self.baseline, old or new
        now = new.source or Source()
        server = seen.setup and seen.setup.server
        if server != "started" and (server or (now.connects and cpu_share(new.processes) < _OWN_WORK)):
            yield "the work is done in a server that both sides use. Check again when the machine is quiet."
        if baseline.source:
            strays = {name for name, found in self.built.code.strays.items() if found is None or name in now.files}
            strays |= set(source.changes(baseline.source, Source(outside=now.outside), new.id))
            if old and old.source:
                strays |= set(source.changes(baseline.source, old.source, new.id))
            if strays:
                yield f"no commit has {some(sorted(strays))} as it was recorded. {_RECORD_AGAIN}"
        if (
            old
            and old.source
            and (leaked := sorted(filter(_is_module, old.source.outside.keys() - now.outside.keys())))
        ):
            yield f"the old side imported {some(leaked)} from the working tree. Put its folder on PYTHONPATH."
        if old and baseline.machine == new.machine:
            moved = settings.all_changes(baseline, old)
            if baseline.work and old.work:
                moved += [count for phase in PHASES for count in grown_counts(baseline.work, old.work, phase)]
            if moved:
                yield f"the old side differs from the baseline in {some(moved)}. Undo that. {_RECORD_AGAIN}"


class OldSides:
    """Those of one host. Nothing is built or read before the first is asked for."""

    def __init__(self, root: Path, store: Store, host: Host, *, asked: bool) -> None:
        self._root, self._store, self._host, self._asked = root, store, host, asked
        self._sides: list[Side] = []

    def last_committed(self, baselines: list[Baseline]) -> Baseline:
        """Of those of several machines. One that is not committed yet is the latest."""
        paths = {self._path(each): each for each in baselines}
        return paths[checkouts.last_committed(self._root, list(paths))]

    def rebuild(self, baseline: Baseline, new: Measurement, packages: Packages) -> Rebuilt:
        """The error says why it cannot be done."""
        if (recorded := self._store.packages(baseline.environment)) is None:
            raise InputError("the baseline's list of packages is missing. Restore it from git.")
        same_machine = baseline.machine == new.machine
        last, now = commit_of_baseline(self._root, self._path(baseline), baseline.source), new.source or Source()
        wanted = Wanted(last, baseline.source, now, recorded, packages, same_machine, self._store.folder)
        built = self._host.rebuild(self._root, wanted, self._asked)
        if (side := next((each for each in self._sides if each.environment == built.environment), None)) is None:
            self._sides.append(side := Side(built.environment))
        return Rebuilt(side, baseline, built)

    def _path(self, baseline: Baseline) -> Path:
        assert baseline.machine is not None
        return self._store.path(baseline.key, baseline.machine)


def _is_module(label: str) -> bool:
    return "/" not in label
