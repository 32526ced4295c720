"""The packages as a baseline recorded them. Only those that the test loads, then or now, are changed back."""

import filecmp
import re
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from pytest_llmperf.environments.builder import Environments
from pytest_llmperf.environments.catalogue import Catalogue, fits
from pytest_llmperf.environments.distributions import OURS
from pytest_llmperf.environments.indexes import Indexes, pooled
from pytest_llmperf.environments.installer import InstallError
from pytest_llmperf.environments.pins import with_pins
from pytest_llmperf.environments.requirement_files import ARCHIVES, Listed
from pytest_llmperf.machine.distribution import Distribution
from pytest_llmperf.machine.packages import changes
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.limits import MAX_UNASKED_BYTES, MAX_UNASKED_S
from pytest_llmperf.records.measurement import Packages, Source
from pytest_llmperf.records.verdicts import PackageChange

# They only run the test, and both sides run today's.
_HARNESS = (OURS, "pytest", "pluggy", "iniconfig", "pygments", "uv")
# They come and go with the build of torch that suits a machine.
_FOR_A_GPU = re.compile(r"nvidia-.*|cuda-.*|(pytorch-)?triton.*")
_ASK = "To fetch without restrictions, run `pytest --llmperf-against=baseline`."


@dataclass(frozen=True)
class PackageSide:
    packages: Packages
    source: Source


def that_matter(old: PackageSide, new: PackageSide, *, same_machine: bool = True) -> list[PackageChange]:
    """The changed packages that the test may have loaded, but not the project, whose files show its changes."""
    origins = old.source.origins, new.source.origins
    moved = {name for name in old.packages.keys() & new.packages.keys() if origins[0].get(name) != origins[1].get(name)}
    found = list(changes(old.packages, new.packages))
    if old.source.used:  # Else its origins are unknown too.
        found += [
            PackageChange(name, old.packages[name], new.packages[name]) for name in moved - {c.package for c in found}
        ]
    used = {*old.source.used, *new.source.used, "python"}
    may_load_any = new.source.connects or new.source.unseen_imports or old.source.unseen_imports

    def matters(change: PackageChange) -> bool:
        name, origin = change.package, new.source.origins.get(change.package, "")
        if name in _HARNESS or (origin.startswith(".") and not origin.endswith(ARCHIVES)):
            return False
        releases = {str(version).partition("+")[0] for version in (change.old, change.new)}
        for_this_machine = name == "python" or _FOR_A_GPU.fullmatch(name) or (len(releases) == 1 and name not in moved)
        if for_this_machine and not same_machine:
            return False
        return name in used or (may_load_any and None not in (change.old, change.new))

    return list(filter(matters, found))


def asked(
    environments: Environments, changed: Collection[PackageChange], old: Source, new: Source, root: Path
) -> Packages:
    """From any index or address that they came from, and built from source if need be."""
    wanted = []
    for name, version in ((each.package, each.old) for each in _in_reach(environments, changed) if each.old):
        origin = old.origins.get(name) if old.used else name in new.origins and "a path or an address"
        if origin and origin.startswith("."):
            origin = (root / origin).resolve().as_uri()
        if origin and "://" not in origin:
            raise InputError(f"{name} {version} came from {origin}, which is not known here. Name it in a SPEC.")
        wanted.append(Requirement(f"{name} @ {origin}" if origin else f"{name}=={version}"))
    return environments.asked_for(wanted, Listed(), [each.package for each in changed if each.old is None])


def unasked(
    environments: Environments,
    indexes: Indexes,
    changed: Collection[PackageChange],
    old: Source,
) -> Packages:
    """Only wheels that are not yanked, of packages that are installed from an index, and from that same index."""
    catalogue, installed = environments.catalogue, environments.interpreter.distributions
    wanted = {each.package: each.old for each in _in_reach(environments, changed) if each.old}
    for name, version in wanted.items():
        if name not in installed:
            raise InputError(f"{name} {version} is no longer installed, so it is not fetched automatically. {_ASK}")
        if installed[name].origin.url or name in old.origins:
            raise InputError(f"{name} came from a path or a URL, so it is not fetched automatically. {_ASK}")
    if sum(_size(installed[name]) for name in wanted) > MAX_UNASKED_BYTES:
        raise InputError(f"the packages to fetch pass the limit of {MAX_UNASKED_BYTES >> 20} MiB. {_ASK}")
    indexes.deadline_s = time.monotonic() + MAX_UNASKED_S
    for name, version in wanted.items():
        if not catalogue.knows(name, version):
            try:
                _fetch_beside(environments, indexes, installed[name], version)
            except InstallError as error:
                raise InputError(f"{name} {version} could not be fetched: {str(error).rstrip('.')}. {_ASK}") from None
    packages = with_pins(
        catalogue.installed, {name: catalogue.get(name, each).version for name, each in wanted.items()}
    )
    return environments.without(packages, {each.package for each in changed if each.old is None})


def _in_reach(environments: Environments, changed: Collection[PackageChange]) -> list[PackageChange]:
    """The changes that can be undone: not Python's, nor to a release that is too old for this plugin."""
    ours = environments.interpreter.distributions.get(OURS)
    floors = {each.name: each.specifier for each in (ours.requirements if ours else ())}
    return [
        each
        for each in changed
        if each.package != "python" and (each.package not in floors or fits(each.old, floors[each.package]))
    ]


def _fetch_beside(environments: Environments, indexes: Indexes, ours: Distribution, version: str) -> None:
    """Fetches a release from the index that the installed one came from, so that no other index can supply a namesake.

    Installers do not record their index, so it is the one whose files match the installed ones.
    """
    catalogue, name = environments.catalogue, ours.name
    indexes.no_index = True
    if not catalogue.installer.offers(name, ours.version):
        indexes.no_index = False  # It is not from a folder of wheels.
    errors: list[InstallError] = []
    for index in pooled(indexes) or [""]:
        indexes.chosen |= {name: index} if index else {}
        try:
            _require_source_of(ours, catalogue)
        except InstallError as error:
            errors.append(error)
            continue
        if catalogue.installer.offers(name, version):
            catalogue.get(name, version)
            return
        why = "the index is out of reach" if catalogue.installer.unreachable else "it has no wheel there, or is yanked"
        errors.insert(0, InstallError(why))
    raise errors[0]


def _require_source_of(ours: Distribution, catalogue: Catalogue) -> None:
    title = f"{ours.name} {ours.version}, to see whether the installed one came from this index"
    try:
        theirs = catalogue.fetch(f"{ours.name}=={ours.version}", title)
    except InstallError as error:
        raise InstallError(f"its index is unknown, since none gave the installed {ours.version}: {error}") from None
    files = [path for path in theirs.paths if not (path.startswith(("../", "bin/")) or ".dist-info/" in path)]
    if any(filecmp.cmpfiles(theirs.site, ours.site, files, shallow=False)[1:]):
        raise InstallError(f"the installed {ours.version} differs from the index's, which may be an unrelated package")


def _size(distribution: Distribution) -> int:
    return sum(map(int, re.findall(r",(\d+)\s*$", distribution.read("RECORD"), re.MULTILINE)))
