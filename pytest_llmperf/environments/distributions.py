"""Installed distributions, and the interpreter that sees them."""

import csv
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from email.parser import HeaderParser
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from pytest_llmperf.environments import programs
from pytest_llmperf.records.errors import InputError

OURS = "pytest-llmperf"
_PROBE = """
import json, platform, sys, sysconfig
print("\\n" + json.dumps([
    sys.executable, getattr(sys, "_base_executable", sys.executable), platform.python_version(),
    sysconfig.get_config_var("EXT_SUFFIX"), sysconfig.get_path("stdlib"), [path for path in sys.path if path],
]))
"""


class Distribution:
    def __init__(self, info: Path) -> None:
        """`info` is its `.dist-info` or `.egg-info`."""
        self.info = info
        self.site = info.parent
        self._files = metadata.PathDistribution(info)
        text = self._read("METADATA") or self._read("PKG-INFO") or self._read("")
        self._head = HeaderParser().parsestr(text.partition("\n\n")[0])
        self.name: str = canonicalize_name(self._head.get("Name", "").strip())
        self.version: str = self._head.get("Version", "").strip()

    @cached_property
    def requirements(self) -> list[Requirement]:
        found = []
        for line in self._head.get_all("Requires-Dist") or self._files.requires or ():
            with suppress(InvalidRequirement):  # As old releases have, and installers let through.
                found.append(Requirement(line))
        return found

    @property
    def extras(self) -> list[str]:
        return self._head.get_all("Provides-Extra", [])

    @cached_property
    def paths(self) -> list[str]:
        """Of its files, from `site`. Without a record, those of its top-level packages."""
        if record := self._read("RECORD"):
            return [row[0] for row in csv.reader(record.splitlines()) if row]
        tops = self._read("top_level.txt").split() or [self.name.replace("-", "_")]
        return [self.info.name, *(path for top in tops for path in (top, f"{top}.py") if (self.site / path).exists())]

    @property
    def installer(self) -> str:
        return self._read("INSTALLER").strip()

    @property
    def url(self) -> str | None:
        """Where it came from, if that was not an index."""
        return self._origin.get("url")

    @property
    def commit(self) -> str | None:
        commit: str | None = self._origin.get("vcs_info", {}).get("commit_id")
        return commit

    @property
    def source_folder(self) -> Path | None:
        if "dir_info" in self._origin:
            return Path(url2pathname(urlsplit(self.url or "").path)).resolve()
        return self.site.resolve() if self._is_developed else None

    @property
    def is_project(self) -> bool:
        """The user's own code, which no index is asked for."""
        editable = self._origin.get("dir_info", {}).get("editable") or self._is_developed
        folder = self.source_folder
        return bool(editable or (folder and Path.cwd().resolve().is_relative_to(folder)))

    @property
    def _is_developed(self) -> bool:
        return self.info.suffix == ".egg-info" and not _is_site(self.site)

    @cached_property
    def _origin(self) -> dict[str, Any]:
        with suppress(ValueError):
            return dict(json.loads(self._read("direct_url.json")))
        return {}

    def _read(self, name: str) -> str:
        with suppress(OSError):
            return (self.info / name).read_text("utf-8", "replace")
        return ""


@dataclass(frozen=True)
class Interpreter:
    executable: str
    base_executable: str
    version: str
    abi: str
    sites: list[Path]
    """The folders on its import path into which distributions are installed."""
    other_paths: list[Path]
    """The rest of that path, without the standard library."""
    distributions: dict[str, Distribution]

    @classmethod
    def at(cls, executable: str) -> "Interpreter":
        ended = programs.run([executable, "-B", "-c", _PROBE])
        try:
            real, base, version, abi, library, paths = json.loads(ended.stdout.strip().rpartition("\n")[2])
        except (ValueError, TypeError):
            raise InputError(
                f"{executable} is not a Python interpreter. For a command that pytest runs through, "
                f"write cmd:{executable}"
            ) from None
        folders = [folder for folder in dict.fromkeys(Path(path).absolute() for path in paths) if folder.is_dir()]
        sites = list(filter(_is_site, folders))
        others = [folder for folder in folders if folder not in sites and not folder.is_relative_to(library)]
        found: dict[str, Distribution] = {}
        for distribution in installed_in([*sites, *others]):
            found.setdefault(distribution.name, distribution)
        return cls(real, base, version, abi, sites, others, found)

    @property
    def markers(self) -> dict[str, str]:
        return {"python_full_version": self.version, "python_version": ".".join(self.version.split(".")[:2])}

    def needs(self, requirement: Requirement, extra: str = "") -> bool:
        return requirement.marker is None or requirement.marker.evaluate(self.markers | {"extra": extra})

    @property
    def python_path(self) -> list[str]:
        """The user's PYTHONPATH, less the folders whose packages would hide an environment's."""
        entries = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        return [str(path) for entry in entries if (path := Path(entry).absolute()) not in self.sites]


def installed_in(folders: Iterable[Path]) -> Iterator[Distribution]:
    for folder in folders:
        found = map(Distribution, [*sorted(folder.glob("*.dist-info")), *sorted(folder.glob("*.egg-info"))])
        yield from (each for each in found if each.name and each.version)


def _is_site(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages") or any(folder.glob("*.dist-info"))
