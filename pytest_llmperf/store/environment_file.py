"""A list of installed packages. Baselines name it by its digest, so that it is stored once."""

from pathlib import Path

from pytest_llmperf.records.measurement import Packages
from pytest_llmperf.records.samples import Record
from pytest_llmperf.store import documents

FOLDER = "_environments"
_ADVICE = "Restore it from git."


class PackageList(Record, frozen=True):
    packages: Packages


def read(path: Path) -> Packages:
    return documents.read(path, PackageList, _ADVICE).packages


def render(packages: Packages) -> str:
    return documents.render({"packages": dict(sorted(packages.items()))})
