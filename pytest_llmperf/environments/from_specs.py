"""From SPECs to environments that a worker can be started in."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement

from pytest_llmperf.environments import builds, bytecode, checkouts, confinement
from pytest_llmperf.environments.builder import Environments, name_of
from pytest_llmperf.environments.builds import Build
from pytest_llmperf.environments.checkouts import Checkout
from pytest_llmperf.environments.commit_pins import CommitPins
from pytest_llmperf.environments.confinement import Services
from pytest_llmperf.environments.distributions import Interpreter
from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.environments.indexes import Indexes
from pytest_llmperf.environments.requirement_files import Listed
from pytest_llmperf.environments.specs import Spec
from pytest_llmperf.environments.workspace import Workspace
from pytest_llmperf.machine.packages import digest
from pytest_llmperf.records.measurement import Packages
from pytest_llmperf.records.units import some


class SpecBuilder:
    def __init__(
        self, workspace: Workspace, indexes: Indexes, progress: Callable[[str], None], how_to_build: Build | None = None
    ) -> None:
        self.how_to_build = how_to_build or Build(None, Path.cwd())
        self.workspace = workspace
        self.progress = progress
        self._indexes = indexes

    @cached_property
    def environments(self) -> Environments:
        """Those of the interpreter that runs this command."""
        return Environments(Interpreter.at(sys.executable), self.workspace, self._indexes, self.progress)

    @cached_property
    def _copy(self) -> Checkout:
        return checkouts.copy_of(self.how_to_build.folder, self.workspace)

    def build(self, spec: Spec, other: Spec) -> Environment:
        if spec.prefix:
            # The command finds our pytest, unless it brings its own.
            return Environment(spec.prefix, self._variables(Path(sys.executable)), is_prefix=True)
        checkout = checkouts.export(spec.ref, self.workspace, progress=self.progress) if spec.ref else None
        environments, missing = self.environments, None
        if spec.python:
            interpreter, missing = self.environments.lend_to(Interpreter.at(spec.python))
            environments = Environments(interpreter, self.workspace, self._indexes, self.progress)
        if checkout and not spec.files:
            against = [checkouts.working_tree(), *self.for_their_pins([other.ref])]
            pins = CommitPins(checkout, against, environments.catalogue)
            if not spec.python:
                given = set(map(name_of, spec.requirements))
                pins.require_applicable(given)
                if not (other.ref or other.files or other.python or other.prefix):
                    pins.require_installed(given.union(map(name_of, other.requirements)))
            spec, other = self.with_pins(spec, pins, other)
        if not (spec.requirements or spec.files or missing is not None):
            return self.with_packages(None, checkout, environments)
        wanted = Spec(requirements=[*(missing or ()), *spec.requirements], files=spec.files)
        return self.with_packages(self.packages(wanted, other, environments), checkout, environments)

    def with_packages(
        self,
        packages: Packages | None,
        checkout: Checkout | None = None,
        environments: Environments | None = None,
        services: Services = "any",
    ) -> Environment:
        """`None` is the interpreter's own packages, in its own environment.

        Other code than today's, be it a commit's or a release's, runs confined to a checkout of its own.
        """
        environments = environments or self.environments
        interpreter = environments.interpreter
        checkout = checkout or (None if packages is None else self._copy)
        python = Path(interpreter.executable) if packages is None else environments.python_with(packages)
        inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        paths = list(filter(None, inherited)) if packages is None else interpreter.python_path
        python_path = os.pathsep.join([*(checkout.import_paths(interpreter) if checkout else ()), *paths])
        folder = checkout.place_of(Path.cwd()) if checkout else Path.cwd()
        variables = self._variables(python) | {"PYTHONPATH": python_path}
        environment = Environment([str(python)], variables, folder, checkout=checkout)
        if checkout is None or checkout.folder == checkout.root:
            return environment
        if self.how_to_build.command and checkout.commit:
            key = interpreter.abi, digest(packages or environments.catalogue.installed)
            checkout = builds.built(environment, self.how_to_build, key, self.workspace, self.progress)
        replaced = _replaced_modules(interpreter, packages, checkout)
        return confinement.confined(
            replace(environment, checkout=checkout), checkout, self.workspace, services, replaced
        )

    def packages(self, spec: Spec, other: Spec, environments: Environments | None = None) -> Packages:
        """Where both sides have files, a package that only the other's names is absent from this one."""
        listed = _joined(spec.files)
        absent = _names(_joined(other.files)) - _names(listed) if spec.files else set()
        return (environments or self.environments).asked_for(spec.requirements, listed, absent)

    def for_their_pins(self, refs: Iterable[str | None]) -> list[Checkout]:
        return [checkouts.export(ref, self.workspace, progress=self.progress, used=()) for ref in refs if ref]

    def with_pins(self, spec: Spec, pins: CommitPins, other: Spec) -> tuple[Spec, Spec]:
        """Both as `packages` takes them."""
        listed, files = pins.to_apply(self._indexes)
        if not (files or pins.added):
            return spec, other
        what = some([*map(str, files), *(f"no {name}" for name in sorted(pins.added))])
        self.progress(f"applying the pins that differ between the commits: {what}")
        return replace(spec, files=[listed]), Spec(files=[Listed(list(map(Requirement, pins.added)))])

    def _variables(self, python: Path) -> dict[str, str]:
        path = os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)])
        return {"PATH": path, **bytecode.kept_in(self.workspace.bytecode)}


def _replaced_modules(todays: Interpreter, packages: Packages | None, checkout: Checkout) -> Iterator[Path]:
    """Of what is installed and not for this side, the modules that an import starts with."""
    edited, gone, kept = {checkout.root / name for name in checkout.edited}, set[Path](), set[Path]()
    for name, each in todays.distributions.items():
        if packages is not None:  # Two packages can share a module.
            is_kept = packages.get(name) == each.version or each.is_project
            tops = (path for path in each.paths if re.fullmatch(r"\w+(/__init__)?\.py", path))
            (kept if is_kept else gone).update(each.site / path for path in tops)
        for folder in each.source_roots:
            yield from (each.site / path for path in each.paths if folder / path in edited)
    yield from gone - kept


def _joined(files: Sequence[Listed]) -> Listed:
    return Listed(
        [each for file in files for each in file.requirements], [each for file in files for each in file.constraints]
    )


def _names(listed: Listed) -> set[str]:
    return set(map(name_of, [*listed.requirements, *listed.constraints]))
