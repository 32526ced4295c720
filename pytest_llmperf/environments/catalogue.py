"""Every distribution that an environment can be made of: those that the user has, and those that uv fetches."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import copy
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from pytest_llmperf.environments import kept_releases
from pytest_llmperf.environments.distributions import OURS, Interpreter
from pytest_llmperf.environments.installer import Installer, InstallError
from pytest_llmperf.environments.requirement_files import UNNAMED
from pytest_llmperf.environments.workspace import Workspace
from pytest_llmperf.machine.distribution import Distribution, installed_in
from pytest_llmperf.records.measurement import Packages


class Catalogue:
    """A distribution goes by its name and version. A second build of one version gets a local part to its version."""

    def __init__(
        self, interpreter: Interpreter, installer: Installer, workspace: Workspace, progress: Callable[[str], None]
    ) -> None:
        self.interpreter = interpreter
        self.installer = installer
        self.installed: Packages = {name: each.version for name, each in interpreter.distributions.items()}
        self._workspace = workspace
        self._progress = progress
        self._known = {(name, each.version): each for name, each in interpreter.distributions.items()}
        self._by_url: dict[str, Distribution] = {}
        self._failed: dict[tuple[str, str], InstallError] = {}

    def is_own(self, name: str) -> bool:
        """The user's project and this plugin are the same in every environment."""
        installed = self.interpreter.distributions.get(name)
        return name == OURS or (installed is not None and installed.is_project)

    def is_fork(self, name: str) -> bool:
        """It is installed from a repository, or from a checkout outside the project, so its version says little."""
        installed, here = self.interpreter.distributions.get(name), Path.cwd().resolve()
        if installed is None or name == OURS:
            return False
        folder = installed.source_folder
        if folder and installed.is_project:
            top = next((each for each in (here, *here.parents) if (each / ".git").exists()), here)
            return not (here.is_relative_to(folder) or folder.is_relative_to(top))
        return bool(installed.origin.vcs_info)

    def offer(self, distributions: Iterable[Distribution]) -> None:
        for each in distributions:
            self._known.setdefault((each.name, each.version), each)

    def has(self, requirement: Requirement) -> bool:
        """Whether it is installed, leaving its extras aside."""
        each = self.interpreter.distributions.get(canonicalize_name(requirement.name))
        if each and requirement.url:
            return _is_from(each, requirement.url)
        return each is not None and fits(each.version, requirement.specifier)

    def knows(self, name: str, version: str) -> bool:
        return (name, version) in self._known

    def get(self, name: str, version: str) -> Distribution:
        key = name, version
        if key not in self._known and key not in self._failed:
            try:
                fetched = self.fetch(f"{name}=={version}", f"{name} {version}")
                if not fits(fetched.version, SpecifierSet(f"=={version}")):
                    raise InstallError(f"uv's settings replace it with {fetched.version}.")
                self._known[key] = self._known.setdefault((name, fetched.version), fetched)
            except InstallError as error:
                self._failed[key] = InstallError(f"{name} {version} cannot be installed: {error}")
        if key in self._failed:
            raise self._failed[key]
        return self._known[key]

    def at(self, url: str, name: str) -> Distribution:
        """What is installed from that address, or else what lies there."""
        for each in self.interpreter.distributions.values():
            if _is_from(each, url):
                return each
        try:
            self._by_url[url] = self._by_url.get(url) or self.fetch(url, f"{name} from its URL")
        except InstallError as error:
            raise InstallError(f"{name} cannot be installed: {error}") from None
        return self._by_url[url]

    def named(self, requirement: Requirement) -> Requirement:
        if requirement.name == UNNAMED:
            requirement = copy(requirement)
            requirement.name = self.at(str(requirement.url), "a package").name
        return requirement

    def from_url(self, requirement: Requirement, name: str) -> str:
        """The version under which it is now known."""
        fetched = self.at(str(requirement.url), name)
        if fetched.name != name:
            raise InstallError(f"The URL given for {name} holds {fetched.name}. Correct the name.")
        return self._as_own_build(fetched)

    def from_index(self, name: str, version: str) -> str:
        """Like `from_url`, for an index's release when a fork with the same version is installed."""
        if (requirement := f"{name}=={version}") not in self._by_url:
            try:
                self._by_url[requirement] = self.fetch(requirement, f"{name} {version}")
            except InstallError as error:
                raise InstallError(f"{name} {version} cannot be installed: {error}") from None
        return self._as_own_build(self._by_url[requirement])

    def _as_own_build(self, fetched: Distribution) -> str:
        name, version = fetched.name, fetched.version
        if (name, version) in self._known and self._known[name, version].site != fetched.site:
            version += f"{'.' if '+' in version else '+'}{fetched.site.name[-6:]}"
        self._known[name, version] = fetched
        return version

    def fetch(self, requirement: str, title: str) -> Distribution:
        """uv's cache saves downloading it again, and ours saves compiling its bytecode again."""
        self._progress(f"fetching {title}")
        folder = self._workspace.new_folder("unpacked")
        self.installer.unpack(requirement, folder)
        unpacked = next(iter(installed_in([folder]).values()), None)
        if unpacked is None:
            raise InstallError("uv's settings leave it out.")
        kept = kept_releases.keep(folder, unpacked.info.stem, self._workspace.releases)
        self._workspace.discard(folder)
        return Distribution(kept / unpacked.info.name)


def _is_from(distribution: Distribution, url: str) -> bool:
    return re.sub(r"[#&](egg|sha256)=[^&]*", "", url) == distribution.origin.pinned(distribution.origin.url)


def fits(version: str | None, specifier: SpecifierSet) -> bool:
    with suppress(InvalidVersion):
        return version is not None and (not specifier or specifier.contains(version, prereleases=True))
    return False
