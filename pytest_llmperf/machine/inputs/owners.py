"""Which installed package a loaded file belongs to."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from pytest_llmperf.machine import packages
from pytest_llmperf.machine.distribution import SITE_NAMES, Distribution, installed_in
from pytest_llmperf.records.measurement import Packages

# These come with pytest's plugins.
_OF_PLUGINS = ("coverage", "execnet")
_OF_THE_INSTALLER = re.compile(r"__editable__|\.(dist|egg)-info|\.pth$|/_version\.py$")


def of(paths: Iterable[str]) -> tuple[tuple[str, ...], Packages]:
    """The packages that own `paths`, pytest's plugins aside: names for this environment, and versions for others."""
    known = [*(re.escape(str(each.absolute())) for each in sites()), *(rf".*?/{name}" for name in SITE_NAMES)]
    in_a_site, tops = re.compile(rf"({'|'.join(known)})[/\\]([^/\\]+)"), defaultdict(set)
    for found in filter(None, map(in_a_site.match, paths)):
        tops[found[1]].add(found[2])
    own, used, elsewhere = {each.resolve() for each in sites()}, set[str](), Packages()
    for site, names in tops.items():
        owners = [each for name in names for each in _owners(Path(site).resolve()).get(name, ())]
        if Path(site).resolve() in own:
            used |= {each.name for each in owners}
        else:
            elsewhere |= {each.name: each.version for each in owners}
    return tuple(sorted(used)), dict(sorted(elsewhere.items()))


@cache
def _owners(site: Path) -> dict[str, list[Distribution]]:
    """For each top-level name in `site`, the packages that have files under it."""
    ours = [each for each in packages.distributions().values() if _real(each.site) == site]
    owners: dict[str, list[Distribution]] = {}
    for each in ours or installed_in([site]).values():
        is_plugin = each.name in _OF_PLUGINS or "[pytest11]" in each.read("entry_points.txt")
        tops = re.findall(r"\n([^/,\n]+)", "\n" + (each.read("RECORD") or "\n".join(each.paths)))
        for top in () if is_plugin and not each.origin.url else {*tops} - {"__pycache__", each.info.name}:
            owners.setdefault(top, []).append(each)
    return owners


_real = cache(Path.resolve)


@cache
def sites() -> set[Path]:
    return {each.site for each in packages.distributions().values() if each.info.suffix == ".dist-info"}


@cache
def not_from_an_index() -> dict[str, Distribution]:
    """The packages installed from a URL or a folder, by the path of each file that no installer wrote."""
    found = (each for name, each in packages.distributions().items() if each.origin.url and name != "pytest-llmperf")
    return {str(each.site / path): each for each in found for path in each.paths if not _OF_THE_INSTALLER.search(path)}


def is_installed(path: str) -> bool:
    """Whether a file is in a folder of packages, also one with another name, as from `pip install --target`."""
    return is_in_a_site(path) or path.startswith(_site_prefixes())


def is_in_a_site(path: str) -> bool:
    return SITE_NAMES[0] in path or SITE_NAMES[1] in path


@cache
def _site_prefixes() -> tuple[str, ...]:
    return tuple(f"{each}{os.sep}" for each in sites())
