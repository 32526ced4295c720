"""Rebuilding what a baseline was recorded on, and telling whether that is what was got."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pytest_llmperf.environments import checkouts, recorded_packages, workspace
from pytest_llmperf.environments.from_specs import SpecBuilder
from pytest_llmperf.environments.indexes import Indexes
from pytest_llmperf.environments.recorded_code import OldCode, RecordedCode
from pytest_llmperf.environments.recorded_packages import PackageSide
from pytest_llmperf.explain import settings
from pytest_llmperf.machine import source
from pytest_llmperf.machine.packages import digest
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Measurement, Packages, Source
from pytest_llmperf.records.phases import grown_counts
from pytest_llmperf.records.units import some
from pytest_llmperf.records.work import PHASES
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.store.baseline_file import Baseline
from pytest_llmperf.store.baseline_folder import Store
from pytest_llmperf.verdict.interference import cpu_share

# Work that is on our own CPU for less than this share of its time, and uses a socket, is partly done by a server.
_OWN_WORK = 0.9
_PROSE = (".md", ".rst")
_RECORD_AGAIN = "If you trust the code as it is, `llmperf accept` makes it the baseline."


@dataclass(frozen=True)
class Rebuilt:
    side: Side
    baseline: Baseline
    code: OldCode
    is_todays: bool
    """It has today's packages and today's code, so a pair would run the same on both sides."""
    unchecked: str | None
    """Why it is not known to be what was recorded."""

    @property
    def name(self) -> str:
        checkout = self.code.checkout
        return f"baseline at {checkout.commit[:8]}" if checkout else "baseline"

    def is_repeated_by(self, run: Measurement) -> bool:
        """Whether the run can stand for the old side, once `shared_changes` has found none."""
        then = self.baseline
        is_alike = self.is_todays and not (self.unchecked or then.carried) and then.machine == run.machine
        return bool(is_alike and then.work and run.work)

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
            strays = {name for name, found in self.code.strays.items() if found is None or name in now.files}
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
            moved = [*settings.changes(baseline, old), *settings.changes_of_build(baseline, old)]
            if baseline.work and old.work:
                moved += [count for phase in PHASES for count in grown_counts(baseline.work, old.work, phase)]
            if moved:
                yield f"the old side differs from the baseline in {some(moved)}. Undo that. {_RECORD_AGAIN}"


class OldSides:
    """They last until `close()`. Nothing is built or read before the first is asked for."""

    def __init__(self, root: Path, store: Store, progress: Callable[[str], None], *, asked: bool) -> None:
        """Unless the user has `asked`, little is fetched."""
        self._root, self._store, self._progress, self._asked = root, store, progress, asked
        self._indexes = Indexes(wheels_only=not asked)
        self._stack = ExitStack()
        self._sides: dict[tuple[object, ...], Side] = {}

    def close(self) -> None:
        self._stack.close()

    def last_committed(self, baselines: list[Baseline]) -> Baseline:
        """Of those of several machines. One that is not committed yet is the latest."""
        paths = {self._path(each): each for each in baselines}
        return paths[checkouts.last_committed(self._root, list(paths))]

    def rebuild(self, baseline: Baseline, new: Measurement, packages: Packages) -> Rebuilt:
        """The error says why it cannot be done."""
        then, now = baseline.source or Source(), new.source or Source()
        code = self._code.find(self._path(baseline), baseline.source, now)
        if (recorded := self._store.packages(baseline.environment)) is None:
            raise InputError("the baseline's list of packages is missing. Restore it from git.")
        changed = recorded_packages.that_matter(
            PackageSide(recorded, then), PackageSide(packages, now), same_machine=baseline.machine == new.machine
        )
        old_packages = None
        if movable := [each for each in changed if each.package != "python"]:
            environments, old_root = self._builder.environments, self._in(code, self._root)
            old_packages = (
                recorded_packages.asked(environments, movable, then, now, old_root)
                if self._asked
                else recorded_packages.unasked(environments, self._indexes, movable, then)
            )
        unchecked = None if then.files else "the baseline has no digests of its code"
        unchecked = unchecked or ("Python itself has changed" if len(movable) < len(changed) else None)
        is_todays = not movable and self._is_todays(code, now)
        return Rebuilt(self._side(code, old_packages), baseline, code, is_todays, unchecked)

    def _is_todays(self, code: OldCode, now: Source) -> bool:
        """A file that the test was not seen to load counts too: native code or a child process may read it."""
        if any(source.digest(self._in(code, self._root) / name) != each for name, each in now.files.items()):
            return False
        same = {(self._root / name).resolve() for name in now.files}
        return all(
            path in same or path.suffix in _PROSE or path.is_relative_to(self._store.folder.resolve())
            for path in (checkouts.edited_since(code.checkout) if code.checkout else ())
        )

    @cached_property
    def _builder(self) -> SpecBuilder:
        return SpecBuilder(self._stack.enter_context(workspace.opened()), self._indexes, self._progress)

    @cached_property
    def _code(self) -> RecordedCode:
        return RecordedCode(self._root, self._builder.workspace)

    def _side(self, code: OldCode, packages: Packages | None) -> Side:
        if (key := (code.checkout, packages and digest(packages))) not in self._sides:
            environment = self._builder.with_packages(packages, code.checkout)
            if packages is None:  # The new side has left bytecode for all of them.
                own = {"PYTHONPYCACHEPREFIX": os.environ.get("PYTHONPYCACHEPREFIX", "")}
                environment = replace(environment, variables={**environment.variables, **own})
            self._sides[key] = Side(environment)
        return self._sides[key]

    def _path(self, baseline: Baseline) -> Path:
        assert baseline.machine is not None
        return self._store.path(baseline.key, baseline.machine)

    @staticmethod
    def _in(code: OldCode, path: Path) -> Path:
        return code.checkout.place_of(path) if code.checkout else path


def _is_module(label: str) -> bool:
    return "/" not in label
