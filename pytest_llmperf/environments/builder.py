"""The environments of one interpreter: which packages a description means, and a Python that has them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from pytest_llmperf.environments import linking
from pytest_llmperf.environments.catalogue import Catalogue, fits
from pytest_llmperf.environments.distributions import OURS, Interpreter
from pytest_llmperf.environments.indexes import Indexes
from pytest_llmperf.environments.installer import Installer, InstallError, UnsolvableError
from pytest_llmperf.environments.pins import with_pins
from pytest_llmperf.environments.requirement_files import Listed
from pytest_llmperf.environments.resolving import Resolver
from pytest_llmperf.environments.workspace import Workspace
from pytest_llmperf.machine.packages import changes, digest
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Packages
from pytest_llmperf.records.verdicts import PackageChange

# `pip freeze` leaves these out.
_NEVER_LISTED = ("pip", "setuptools", "wheel", "uv")
# The plugin needs these, whatever a side lists. httpx-sse is named since nothing else may depend on it.
_MEASURING = (OURS, "httpx-sse")


class Environments:
    def __init__(
        self, interpreter: Interpreter, workspace: Workspace, indexes: Indexes, progress: Callable[[str], None]
    ) -> None:
        self.interpreter = interpreter
        installer = Installer(interpreter.executable, indexes, workspace.scratch)
        self.catalogue = Catalogue(interpreter, installer, workspace, progress)
        self.resolver = Resolver(self.catalogue, workspace)
        self._workspace = workspace
        self._progress = progress
        self._pythons: dict[str, Path] = {}

    def asked_for(self, direct: Sequence[Requirement], listed: Listed, absent: Collection[str]) -> Packages:
        """The installed packages, changed as little as these requirements allow. `direct` overrules `listed`."""
        installed = self.catalogue.installed
        if OURS in map(name_of, direct):
            raise InputError(f"Both sides measure with the {OURS} that is running. Leave it out of the SPEC.")
        locked = self._by_name(listed.constraints)
        from_files = self._by_name(listed.requirements)
        from_files |= {name: each for name, each in locked.items() if name in installed or name in from_files}
        own = {name for name in from_files if self.catalogue.is_own(name) and not self.catalogue.is_fork(name)}
        chosen = {name: each for name, each in from_files.items() if name not in own}
        pins, wanted = self._pinned((chosen | self._by_name(direct)).values())
        addressed = {name: each for name, each in locked.items() if each.url and name not in installed}
        while needed := {other for _, other in self.resolver.conflicts(pins)} & addressed.keys() - pins.keys():
            pins |= self._pinned(addressed[name] for name in needed)[0]  # The solver would look for it by name.
        base = self.without(with_pins(installed, pins), set(absent) - pins.keys())
        fallback = {name: version for name, each in locked.items() if (version := exact(each))}
        try:
            packages = self.resolver.resolve(base, pins, fallback, wanted)
        except UnsolvableError as error:
            packages = self._despite(error, base, pins, wanted)
        return self.without(packages, set(packages) - pins.keys()) if self._is_a_freeze(listed, pins) else packages

    def rebuilt(self, listed: Packages) -> tuple[Packages, dict[PackageChange, str]]:
        """As much of a recorded list as can be had here, and why each other change must stay as it is installed."""
        packages, left = dict(self.catalogue.installed), {}
        for change in changes(listed, {"python": self.interpreter.version, **packages}):
            if change.package == "python":
                left[change] = "to compare two interpreters, run `llmperf ab --old PATH_OF_THE_OLD_PYTHON`"
            elif self.catalogue.is_own(change.package):
                left[change] = "it only measures" if change.package == OURS else "it is installed from your own files"
            else:
                try:
                    version = change.old and self._version(change.package, change.old)
                    packages = with_pins(packages, {change.package: version})
                except InstallError as error:
                    left[change] = str(error)
        packages |= {name: self.catalogue.installed[name] for name in self._needed_by(_MEASURING) - packages.keys()}
        return packages, left

    def python_with(self, packages: Packages) -> Path:
        if (key := digest(packages)) not in self._pythons:
            chosen = [self.catalogue.get(name, version) for name, version in packages.items()]
            folder = self._workspace.new_folder("environment")
            try:
                self._pythons[key] = linking.make_environment(
                    folder, self.interpreter, chosen, self._workspace.bytecode
                )
            except OSError as error:
                raise InputError(
                    f"Cannot link an environment in {folder} ({error.strerror}). Check that disk."
                ) from None
        return self._pythons[key]

    def _by_name(self, requirements: Iterable[Requirement]) -> dict[str, Requirement]:
        """One requirement for each package, without those for other platforms."""
        groups = defaultdict(list)
        for each in map(self.catalogue.named, filter(self.interpreter.needs, requirements)):
            groups[name_of(each)].append(each)
        return {name: self._one_of(name, group) for name, group in groups.items()}

    def _one_of(self, name: str, group: list[Requirement]) -> Requirement:
        """Ranges add up. Of several versions, the installed one wins, or else the last of its kind of build."""
        installed, fixed = self.catalogue.installed.get(name), [each for each in group if each.url or exact(each)]
        if len(fixed) < 2 and not any(each.url for each in group):
            extras = ",".join(extra for each in group for extra in each.extras)
            return Requirement(
                f"{name}[{extras}]{','.join(str(clause) for each in group for clause in each.specifier)}"
            )
        alike = [each for each in fixed if each.url or _build(exact(each)) == _build(installed)]
        if installed and not alike and len({_build(exact(each)) for each in fixed}) > 1:
            raise InstallError(f"No listed build of {name} is like the installed {installed}. Install a listed build.")
        return max(reversed(alike or fixed), key=lambda each: fits(installed, each.specifier))

    def _pinned(self, requirements: Iterable[Requirement]) -> tuple[Packages, list[Requirement]]:
        """The versions that are given outright, and the requirements that need the solver."""
        pins, wanted = {}, []
        for each in requirements:
            name = name_of(each)
            if each.url:
                pins[name] = self.catalogue.from_url(each, name)
            elif version := exact(each):
                pins[name] = self._same_build(name, version)
            if name not in pins or each.extras:
                wanted.append(Requirement(f"{name}[{','.join(each.extras)}]{'' if name in pins else each.specifier}"))
        return pins, wanted

    def _same_build(self, name: str, version: str) -> str:
        """Beside an installed 2.9.0+cu128, `torch==2.8.0` never means 2.8.0+cpu."""
        installed = self.catalogue.installed.get(name)
        if installed == version and self.catalogue.is_fork(name):
            return self.catalogue.from_index(name, version)
        if installed is None or _build(version) or fits(installed, SpecifierSet(f"=={version}")):
            return self._version(name, version)
        if _build(installed):
            with suppress(InstallError):
                return self._version(name, f"{version}+{_build(installed)}")
        if _build(found := self._version(name, version)) not in ("", _build(installed)):
            raise InstallError(
                f"{name} {found} was found, which is another kind of build than the installed {installed}. "
                f"Name the index that has your build, or ask for {name}=={found}."
            )
        return found

    def _version(self, name: str, version: str) -> str:
        """`torch==2.9.0` is content with the 2.9.0+cu128 that is installed."""
        installed = self.catalogue.installed.get(name)
        if installed and (installed == version or fits(installed, SpecifierSet(f"=={version}"))):
            return installed
        return self.catalogue.get(name, version).version

    def _despite(self, error: UnsolvableError, base: Packages, pins: Packages, wanted: list[Requirement]) -> Packages:
        try:
            packages = self.resolver.resolve_as_pip(base, pins, wanted)
        except UnsolvableError:
            raise UnsolvableError(f"The requirements cannot be met: {error}") from None
        for name, other in dict.fromkeys(self.resolver.conflicts(packages)):
            self._progress(
                f"warning: {name} does not accept {other} {packages.get(other)}, and no other release was found"
            )
        return packages

    def _is_a_freeze(self, listed: Listed, pins: Packages) -> bool:
        """A file that pins pytest, and all that its packages need, describes a whole environment."""
        is_exact = all(each.url or exact(each) for each in listed.requirements)
        unmet = {other for _, other in self.resolver.conflicts(pins)} - set(_NEVER_LISTED)
        return is_exact and "pytest" in map(name_of, listed.requirements) and not unmet

    def without(self, packages: Packages, unwanted: set[str]) -> Packages:
        """Removes the `unwanted` packages, except for the user's own builds and what the others need."""
        kept = [
            name
            for name, version in packages.items()
            if name not in unwanted
            or name in _NEVER_LISTED + _MEASURING
            or "+" in version
            or self.catalogue.is_own(name)
        ]
        needed = self._needed_by(kept, packages)
        return {name: version for name, version in packages.items() if name in needed}

    def _needed_by(self, names: Iterable[str], packages: Packages | None = None) -> set[str]:
        """These packages and all that they depend on, as far as they are present."""
        packages, found, waiting = packages or self.catalogue.installed, set(), list(names)
        while waiting:
            if (name := waiting.pop()) in packages and name not in found:
                found.add(name)
                waiting += map(
                    name_of, filter(self.interpreter.needs, self.catalogue.get(name, packages[name]).requirements)
                )
        return found

    def lend_to(self, other: Interpreter) -> tuple[Interpreter, list[Requirement]]:
        """Another interpreter, with this plugin and the user's project added. Also what uv must fetch for it."""
        ours = self.interpreter.distributions
        names = self._needed_by(_MEASURING) - {"uv"} | {name for name in ours if self.catalogue.is_own(name)}
        missing = [ours[name] for name in sorted(names) if name == OURS or name not in other.distributions]
        lent = {each.name: each for each in missing if other.abi == self.interpreter.abi or not linking.is_native(each)}
        fetched = [Requirement(each.name) for each in missing if each.name not in lent and not each.is_project]
        return replace(other, distributions=other.distributions | lent), fetched


def name_of(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def _build(version: str | None) -> str:
    return (version or "").partition("+")[2]


def exact(requirement: Requirement) -> str | None:
    clauses = list(requirement.specifier)
    is_exact = len(clauses) == 1 and clauses[0].operator in ("==", "===") and "*" not in clauses[0].version
    return clauses[0].version if is_exact else None
