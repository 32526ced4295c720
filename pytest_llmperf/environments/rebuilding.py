"""An environment with the code and the packages that a baseline was recorded on."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pytest_llmperf.environments import bytecode, recorded_packages
from pytest_llmperf.environments.builds import Build
from pytest_llmperf.environments.confinement import Services
from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.environments.from_specs import SpecBuilder
from pytest_llmperf.environments.indexes import Indexes
from pytest_llmperf.environments.recorded_code import OldCode, RecordedCode
from pytest_llmperf.environments.recorded_packages import PackageSide
from pytest_llmperf.environments.workspace import Workspace
from pytest_llmperf.machine import source
from pytest_llmperf.machine.packages import digest
from pytest_llmperf.records.measurement import Packages, Source


@dataclass(frozen=True)
class Wanted:
    last: str | None
    """The commit that last changed the baseline."""
    then: Source | None
    now: Source
    recorded: Packages
    installed: Packages
    same_machine: bool
    baselines: Path
    """Their folder."""
    services: Services


@dataclass(frozen=True)
class Built:
    environment: Environment
    code: OldCode
    is_todays: bool
    """It has today's packages and today's code, so a pair would run the same on both sides."""
    unchecked: str | None
    """Why it is not known to be what was recorded."""
    made: set[str]
    """By `llmperf_build`. No two machines build the same bytes."""


class Rebuilder:
    def __init__(
        self, root: Path, workspace: Workspace, progress: Callable[[str], None], build: Build, *, asked: bool
    ) -> None:
        """Unless the user has `asked`, little is fetched."""
        self._root, self._asked = root, asked
        self._indexes = Indexes(wheels_only=not asked)
        self._builder = SpecBuilder(workspace, self._indexes, progress, build)
        self._code = RecordedCode(root, workspace, progress, is_built=bool(build.command))
        self._built: dict[tuple[object, ...], Environment] = {}

    def build(self, wanted: Wanted) -> Built:
        """The error says why it cannot be done."""
        then, now = wanted.then or Source(), wanted.now
        code = self._code.find(wanted.last, wanted.then, now)
        old_root = code.checkout.place_of(self._root)
        changed = recorded_packages.that_matter(
            PackageSide(wanted.recorded, then), PackageSide(wanted.installed, now), same_machine=wanted.same_machine
        )
        old_packages = None
        if movable := [each for each in changed if each.package != "python"]:
            environments = self._builder.environments
            old_packages = (
                recorded_packages.asked(environments, movable, then, now, old_root)
                if self._asked
                else recorded_packages.unasked(environments, self._indexes, movable, then)
            )
        unchecked = None if then.files else "the baseline does not say which code it ran"
        unchecked = unchecked or ("Python itself has changed" if len(movable) < len(changed) else None)
        is_todays = not movable and self._is_todays(code, old_root, wanted)
        environment = self._environment(code, old_packages, wanted.services)
        assert environment.checkout is not None
        made = environment.checkout.from_rootdir(self._root, environment.checkout.built)
        return Built(environment, code, is_todays, unchecked, made)

    def _is_todays(self, code: OldCode, old_root: Path, wanted: Wanted) -> bool:
        """A file that the test was not seen to load counts too: native code or a child process may read it."""
        if any(source.digest(old_root / name) != each for name, each in wanted.now.files.items()):
            return False
        same = {(self._root / name).resolve() for name in wanted.now.files}
        return same.issuperset(code.checkout.edited_work(wanted.baselines))

    def _environment(self, code: OldCode, packages: Packages | None, services: Services) -> Environment:
        if (key := (code.checkout, packages and digest(packages), services)) not in self._built:
            environment = self._builder.with_packages(packages, code.checkout, services=services)
            if packages is None:  # The new side has left bytecode for all of them.
                own = {bytecode.PREFIX: os.environ.get(bytecode.PREFIX, ""), **Environment.current().variables}
                environment = environment.with_variables(own)
            self._built[key] = environment
        return self._built[key]
