"""From a set of packages and some pins to a consistent set, with as little moved as possible."""

import copy
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from pytest_llmperf.environments.catalogue import Catalogue, fits
from pytest_llmperf.environments.installer import HERE, InstallError, UnsolvableError
from pytest_llmperf.environments.pins import Pins, with_pins
from pytest_llmperf.environments.workspace import Workspace
from pytest_llmperf.records.measurement import Packages


class Resolver:
    def __init__(self, catalogue: Catalogue, workspace: Workspace) -> None:
        self._catalogue = catalogue
        self._workspace = workspace
        self._tolerated: set[tuple[str, str]] = set()
        self.tolerate(catalogue.installed)

    def tolerate(self, packages: Packages) -> None:
        """These packages ran together, so their unmet requirements are no reason to change anything."""
        self._tolerated |= set(self.conflicts(packages))

    def conflicts(self, packages: Packages) -> list[tuple[str, str]]:
        """Each package with another whose version, or absence, it does not accept."""
        return [
            (name, needed)
            for name, version in packages.items()
            for needed, requirement in self._requirements(name, version)
            if self._catalogue.interpreter.needs(requirement) and not fits(packages.get(needed), requirement.specifier)
        ]

    def accepts(self, packages: Packages, name: str, other: str, version: str | None) -> bool:
        return name not in packages or all(
            fits(version, requirement.specifier)
            for needed, requirement in self._requirements(name, packages[name])
            if needed == other and self._catalogue.interpreter.needs(requirement)
        )

    def resolve(self, base: Packages, pins: Pins, fallback: Packages, wanted: Sequence[Requirement] = ()) -> Packages:
        """What cannot stay as in `base` becomes as in `fallback`, or else whatever uv finds."""
        packages = self._falling_back(with_pins(base, pins), pins, fallback)
        if not wanted and not self.conflicts(packages):
            return packages
        packages = with_pins(packages, self._solve(packages, pins, wanted, roots=list(packages)))
        if needed := [name for name, version in pins.items() if version is None and name in packages]:
            raise UnsolvableError(f"Another package needs {', '.join(needed)}.")
        return packages

    def resolve_as_pip(self, base: Packages, pins: Pins, wanted: Sequence[Requirement]) -> Packages:
        """The pins get what they need, whatever the other packages ask for."""
        packages = with_pins(base, pins)
        return with_pins(packages, self._solve(packages, pins, wanted, roots=[name for name in pins if pins[name]]))

    def _falling_back(self, packages: Packages, pins: Pins, fallback: Packages) -> Packages:
        conflicts = self.conflicts(packages)
        for name in dict.fromkeys(name for pair in conflicts for name in reversed(pair)):
            if name not in pins and name in fallback and fallback[name] != packages.get(name):
                moved = packages | {name: fallback[name]}
                if any(name in pair for pair in set(conflicts) - set(self.conflicts(moved))):
                    return self._falling_back(moved, {**pins, name: fallback[name]}, fallback)
        return packages

    def _requirements(self, name: str, version: str) -> Iterator[tuple[str, Requirement]]:
        """The user's project is left out: its own pins are what the search must get past."""
        if not self._catalogue.is_own(name):
            for requirement in self._catalogue.get(name, version).requirements:
                needed = canonicalize_name(requirement.name)
                if (name, needed) not in self._tolerated and not self._catalogue.is_own(needed):
                    yield needed, requirement

    def _solve(self, packages: Packages, pins: Pins, wanted: Sequence[Requirement], roots: list[str]) -> Packages:
        """The packages that must change. uv sees each one that we have as a wheel that holds only its metadata."""
        wheels = self._workspace.new_folder("metadata")
        lines, preferred, held = list(map(str, wanted)), {}, list[str]()
        asked = {canonicalize_name(each.name) for each in wanted}
        for name, version in packages.items():
            with suppress(InvalidVersion):
                preferred[name] = str(Version(version if "+" in version else version + HERE))
                address = f"{name} @ {self._write_wheel(wheels, name, version, preferred[name]).as_uri()}"
                # No index can replace a build of the user's own, and none need learn its name.
                own = self._catalogue.is_own(name) or "+" in version or self._catalogue.get(name, version).origin.url
                if name in pins or (own and name not in asked):
                    (lines if name in roots else held).append(address)
                elif name in roots:
                    lines.append(name)
        solved = self._catalogue.installer.solve(lines, held, preferred, wheels)
        moved = {name: version for name, version in solved.items() if version != preferred.get(name)}
        for name, version in moved.items():
            if self._catalogue.is_own(name):
                raise InstallError(f"Another package needs another release of {name}.")
            self._catalogue.get(name, version)
        return moved

    def _write_wheel(self, folder: Path, name: str, version: str, shown_version: str) -> Path:
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {shown_version}"]
        extras = self._catalogue.get(name, version).head.get_all("Provides-Extra", [])
        lines += [f"Provides-Extra: {extra}" for extra in extras]
        lines += [f"Requires-Dist: {_by_name(requirement)}" for _, requirement in self._requirements(name, version)]
        stem = f"{name.replace('-', '_')}-{shown_version}"
        path = folder / f"{stem}-py3-none-any.whl"
        with zipfile.ZipFile(path, "w") as wheel:
            wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines) + "\n")
        return path


def _by_name(requirement: Requirement) -> Requirement:
    """What is installed under that name will do for an address."""
    plain = copy.copy(requirement)
    plain.url = None
    return plain
