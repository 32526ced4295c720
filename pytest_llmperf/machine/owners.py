"""Which installed package a loaded file belongs to."""

import os
import re
from collections.abc import Collection
from functools import cache
from pathlib import Path

from pytest_llmperf.machine import packages
from pytest_llmperf.machine.distribution import Distribution

# These come with pytest's plugins.
_OF_PLUGINS = ("coverage", "execnet")


def of(paths: Collection[str]) -> tuple[str, ...]:
    """Without pytest's plugins, which any test loads."""
    used = set()
    for site, owners in _owners().items():
        tops = {path[len(site) :].partition(os.sep)[0] for path in paths if path.startswith(site)}
        used |= {name for top in tops for name in owners.get(top, ())}
    return tuple(sorted(used))


@cache
def _owners() -> dict[str, dict[str, list[str]]]:
    """By folder of packages and by name within it, who has files there."""
    owners: dict[str, dict[str, list[str]]] = {}
    for name, each in packages.distributions().items():
        is_plugin = name in _OF_PLUGINS or "[pytest11]" in each.read("entry_points.txt")
        tops = re.findall(r"^[^/,\n]+", each.read("RECORD") or "\n".join(each.paths), re.MULTILINE)
        for top in () if is_plugin and not each.origin.url else {*tops} - {"__pycache__"}:
            owners.setdefault(f"{each.site.absolute()}{os.sep}", {}).setdefault(top, []).append(name)
    return owners


@cache
def sites() -> set[Path]:
    return {each.site for each in packages.distributions().values() if each.info.suffix == ".dist-info"}


@cache
def not_from_an_index() -> dict[str, Distribution]:
    """By the path of each of their files."""
    found = (each for name, each in packages.distributions().items() if each.origin.url and name != "pytest-llmperf")
    return {str(each.site / path): each for each in found for path in each.paths if "__editable__" not in path}
