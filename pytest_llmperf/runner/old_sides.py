"""The old sides that are rebuilt from baselines, and checking that they are what was recorded."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from pytest_llmperf.environments import checkouts
from pytest_llmperf.environments.builds import Build
from pytest_llmperf.environments.confinement import Services
from pytest_llmperf.environments.rebuilding import Built, Wanted
from pytest_llmperf.environments.recorded_code import commit_of_baseline
from pytest_llmperf.explain.settings import all_changes
from pytest_llmperf.judge.decide import OldSide, Table
from pytest_llmperf.judge.outcomes import judge
from pytest_llmperf.judge.rule import looks_worse
from pytest_llmperf.machine import source
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import OF_THE_MACHINE, Machine, Measurement, Packages, Source
from pytest_llmperf.records.phases import grown_counts
from pytest_llmperf.records.units import some
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.records.work import PHASES
from pytest_llmperf.runner import obstacles, unguarded
from pytest_llmperf.runner.hosts.host import Host
from pytest_llmperf.runner.settings import Settings
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.store.baseline_file import Baseline
from pytest_llmperf.store.baseline_folder import Store

_ASK = "`pytest --llmperf-against=baseline`"
_NOTHING_CHANGED = "code and packages are unchanged, so the old code would be the same as the new."
_RECORD_AGAIN = "If you trust the code as it is, `llmperf accept` makes it the baseline."


@dataclass(frozen=True)
class Rebuilt:
    side: Side
    baseline: Baseline
    built: Built
    recorded_files: Collection[str]
    """Those of all baselines that share this side. A worker's record also holds what its earlier tests read."""

    @property
    def name(self) -> str:
        commit = self.built.code.checkout.commit
        return f"baseline at {commit[:8]}" if commit else "baseline"

    def is_repeated_by(self, run: Measurement) -> bool:
        """Whether pairs would compare the run with itself, and so pass whatever made it slower."""
        return self.built.is_todays and not self.built.unchecked and self.baseline.machine == run.machine

    def obstacles(self, old: Measurement, new: Measurement, packages: Packages, baselines: str) -> Iterator[str]:
        """The obstacles that show once both sides have run."""
        yield from obstacles.not_old(self.side, old, new, packages)
        yield from self.shared_changes(new, old)
        if not (self.baseline.source and self.baseline.source.whole_tree):
            yield from obstacles.unchecked_builds(self.side, old, baselines, self.baseline.source)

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
            moved = all_changes(baseline, old)
            if baseline.work and old.work:
                moved += [count for phase in PHASES for count in grown_counts(baseline.work, old.work, phase)]
            if moved:
                yield f"the old side differs from the baseline in {some(moved)}. Undo that change. {_RECORD_AGAIN}"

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
        if self.baseline.machine != new.machine:  # Machines differ in their programs and .env files.
            strays -= {name for name in strays if source.is_dotenv(name) and name not in now.files | now.outside}
            strays -= {name for name in strays if name.startswith(OF_THE_MACHINE)}
        return strays


@dataclass
class Sought:
    """The result of trying to build the old side of one measurement."""

    rebuilt: Rebuilt | None
    obstacle: str | None = None
    """Why it cannot run, or cannot clear a slowdown."""
    is_setup: bool = False
    """The obstacle lies in the project's set-up, so the user can remove it."""
    runs: bool = False

    def note(self, obstacle: str | None) -> None:
        self.obstacle, self.is_setup = obstacle, bool(obstacle and self.rebuilt and self.rebuilt.built.code.strays)


class OldSides:
    """The old sides on one host. Nothing is built or read before the first is asked for."""

    def __init__(self, settings: Settings, store: Store, host: Host, *, asked: bool) -> None:
        self._root, self._store, self._host, self._asked = Path(settings.root), store, host, asked
        self._build = Build(settings.build, self._root)
        self._sides: dict[Side, set[str]] = {}
        self._last_committed = cache(lambda paths: checkouts.last_committed(self._root, list(paths)))

    def last_committed(self, baselines: Sequence[Baseline]) -> Baseline | None:
        """The latest among baselines of several machines. One that is not committed yet is the latest."""
        if not baselines[1:]:
            return next(iter(baselines), None)
        paths = {self._path(each): each for each in baselines}
        return paths[self._last_committed(tuple(paths))]

    def guess(self, baselines: Sequence[Baseline], machine: Machine) -> Side | None:
        """The old side for a test that has not run yet, assuming that it uses what its baseline did."""
        with suppress(InputError):
            if baseline := self.last_committed([each for each in baselines if each.key == baselines[0].key]):
                return self._rebuild(baseline, replace(baseline, machine=machine), self._host.packages()).side
        return None

    def seek(self, baseline: Baseline, stored: Outcome, packages: Packages) -> Sought:
        run = stored.measurement
        try:
            rebuilt = self._rebuild(baseline, run, packages)
        except InputError as error:
            return Sought(None, str(error), is_setup=True)
        sought, is_todays = Sought(rebuilt), rebuilt.built.is_todays
        sought.note(next(rebuilt.shared_changes(run, run if is_todays else None), None))
        is_timed = stored.reference is not None and stored.reason != "nothing_to_compare"
        if is_timed and not (sought.obstacle or self._asked) and rebuilt.is_repeated_by(run):
            sought.obstacle = _NOTHING_CHANGED
        # With an obstacle, pairs can only prove a regression. Two identical sides cannot, so they are not run.
        sought.runs = not (sought.obstacle and is_todays)
        return sought

    def inspect(self, sought: Sought, table: Table, stored: Outcome, packages: Packages) -> OldSide:
        """The old side as the judge sees it, with any obstacle that its workers have shown."""
        if not (rebuilt := sought.rebuilt) or not sought.runs:
            is_moot = sought.obstacle == _NOTHING_CHANGED and stored.verdict == "regressed"
            return OldSide(runs=False, obstacle=None if is_moot else sought.obstacle)
        if table.lost_old:
            why = rebuilt.side.log.why_not(stored.id).strip().splitlines()
            lost = f"the old side could not run the test: {' '.join(dict.fromkeys([why[0], why[-1].strip()]))}"
            sought.obstacle, sought.is_setup = sought.obstacle or lost, True
        elif table.old and table.new:
            sought.note(next(rebuilt.obstacles(table.old, table.new, packages, str(self._store.folder)), None))
            if rebuilt.built.unchecked and not sought.obstacle and _is_beyond_the_gate(stored, rebuilt.baseline):
                sought.obstacle = (
                    f"{rebuilt.built.unchecked}, and the times are beyond the tolerance. "
                    "Compare with a commit that you trust: pytest --llmperf-against=git:REF"
                )
        return OldSide(rebuilt.name, obstacle=sought.obstacle)

    def _rebuild(self, baseline: Baseline, new: Measurement, packages: Packages) -> Rebuilt:
        """The error says why it cannot be done."""
        if (recorded := self._store.packages(baseline.environment)) is None:
            raise InputError("the baseline's list of packages is missing. Restore it from git.")
        if not self._asked and any(each.source and each.source.sends for each in (baseline, new)):
            raise InputError(
                f"the test sends data to a service, which its old code could harm. To run it anyway, use {_ASK}."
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


def _is_beyond_the_gate(stored: Outcome, baseline: Baseline) -> bool:
    """By the raw figures, with no allowance for the machine."""
    outcome = judge(stored.measurement, baseline, stored.tolerances)
    if outcome.verdict == "stale":
        outcome = unguarded.before_replacing(outcome, baseline)
    return bool(looks_worse(outcome.metrics))
