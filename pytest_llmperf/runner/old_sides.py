"""The sides that stand for baselines, and telling whether they are what was recorded."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_llmperf.environments import checkouts
from pytest_llmperf.environments.builds import Build
from pytest_llmperf.environments.confinement import Services
from pytest_llmperf.environments.rebuilding import Built, Wanted
from pytest_llmperf.environments.recorded_code import commit_of_baseline
from pytest_llmperf.explain import settings
from pytest_llmperf.machine import source
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import OF_THE_MACHINE, Measurement, Packages, Source
from pytest_llmperf.records.phases import grown_counts
from pytest_llmperf.records.units import some
from pytest_llmperf.records.work import PHASES
from pytest_llmperf.runner import obstacles
from pytest_llmperf.runner.hosts.host import Host
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.store.baseline_file import Baseline
from pytest_llmperf.store.baseline_folder import Store

_ASK = "`pytest --llmperf-against=baseline`"
_RECORD_AGAIN = "If you trust the code as it is, `llmperf accept` makes it the baseline."


@dataclass(frozen=True)
class Rebuilt:
    side: Side
    baseline: Baseline
    built: Built
    recorded_files: Collection[str]
    """Of all baselines that this side stands for. A process's record holds what its earlier tests read too."""

    @property
    def name(self) -> str:
        commit = self.built.code.checkout.commit
        return f"baseline at {commit[:8]}" if commit else "baseline"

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
        if server != "started" and (server or obstacles.waits_for_a_service(new)):
            yield obstacles.SHARED_SERVER
        if baseline.source and (strays := self._strays(baseline.source, new, old)):
            programs = {*baseline.source.programs, *now.programs, *(old.source.programs if old and old.source else ())}
            if built := sorted(strays & programs):
                yield obstacles.not_rebuilt(built)
            yield f"no commit has {some(sorted(strays))} as it was recorded. {_RECORD_AGAIN}"
        if old and baseline.machine == new.machine:
            moved = settings.all_changes(baseline, old)
            if baseline.work and old.work:
                moved += [count for phase in PHASES for count in grown_counts(baseline.work, old.work, phase)]
            if moved:
                yield f"the old side differs from the baseline in {some(moved)}. Undo that. {_RECORD_AGAIN}"

    def _strays(self, then: Source, new: Measurement, old: Measurement | None) -> set[str]:
        """The inputs that are not as they were recorded, in the old side or in what it is going to be given."""
        now, really = new.source or Source(), old and old.source
        strays = {name for name, found in self.built.code.strays.items() if found is None or name in now.files}
        if really:
            strays |= {*source.changes(then, really, new.id), *source.replaced(then, really)}
            strays |= set(really.todays) - set(self.recorded_files) - then.outside.keys() if then.whole_tree else set()
        shared = {name: each for name, each in now.outside.items() if name not in now.programs}
        strays |= set(source.changes(then, Source(outside=shared), new.id))
        strays |= {name for name, version in now.elsewhere.items() if then.elsewhere.get(name, version) != version}
        strays -= self.built.made
        if self.baseline.machine != new.machine:  # Each has programs of its own, and a laptop has its .env file.
            strays -= {name for name in strays if source.is_dotenv(name) and name not in now.files | now.outside}
            strays -= {name for name in strays if name.startswith(OF_THE_MACHINE)}
        return strays


class OldSides:
    """Those of one host. Nothing is built or read before the first is asked for."""

    def __init__(self, root: Path, store: Store, host: Host, build: Build, *, asked: bool) -> None:
        self._root, self._store, self._host, self._build, self._asked = root, store, host, build, asked
        self._sides: dict[Side, set[str]] = {}

    def last_committed(self, baselines: list[Baseline]) -> Baseline:
        """Of those of several machines. One that is not committed yet is the latest."""
        paths = {self._path(each): each for each in baselines}
        return paths[checkouts.last_committed(self._root, list(paths))]

    def rebuild(self, baseline: Baseline, new: Measurement, packages: Packages) -> Rebuilt:
        """The error says why it cannot be done."""
        if (recorded := self._store.packages(baseline.environment)) is None:
            raise InputError("the baseline's list of packages is missing. Restore it from git.")
        if not self._asked and any(each.source and each.source.sends for each in (baseline, new)):
            raise InputError(
                f"the test sends data to a service, which its old code could harm. To allow that, run {_ASK}."
            )
        same_machine, is_local = baseline.machine == new.machine, new.setup and new.setup.server == "local"
        services: Services = "any" if self._asked else "of_native_code" if is_local else "none"
        last, now = commit_of_baseline(self._root, self._path(baseline), baseline.source), new.source or Source()
        wanted = Wanted(last, baseline.source, now, recorded, packages, same_machine, self._store.folder, services)
        built = self._host.rebuild(self._root, wanted, self._asked, self._build)
        if (side := next((each for each in self._sides if each.environment == built.environment), None)) is None:
            self._sides[side := Side(built.environment)] = set()
        self._sides[side].update(baseline.source.files if baseline.source else ())
        return Rebuilt(side, baseline, built, self._sides[side])

    def _path(self, baseline: Baseline) -> Path:
        assert baseline.machine is not None
        return self._store.path(baseline.key, baseline.machine)
