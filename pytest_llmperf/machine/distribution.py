"""An installed distribution, as its metadata describes it."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import suppress
from email.parser import HeaderParser
from functools import cached_property
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

SITE_NAMES = ("site-packages", "dist-packages")


class Origin(msgspec.Struct):
    """`direct_url.json`. It is empty for what came from an index."""

    url: str = ""
    subdirectory: str = ""
    vcs_info: dict[str, object] = {}
    dir_info: dict[str, object] | None = None

    @property
    def path(self) -> Path | None:
        if not self.url.startswith("file:"):
            return None
        from urllib.request import url2pathname  # It brings ssl and http with it.

        return Path(url2pathname(urlsplit(self.url).path)).resolve()

    def pinned(self, address: str) -> str:
        """As pip writes it, with the commit and the folder."""
        if self.vcs_info:
            address = f"{self.vcs_info.get('vcs')}+{address}@{self.vcs_info.get('commit_id')}"
        return f"{address}#subdirectory={self.subdirectory}" if self.subdirectory else address


class Distribution:
    def __init__(self, info: Path) -> None:
        """`info` is its `.dist-info` or `.egg-info`."""
        self.info = info
        self.site = info.parent
        text = self.read("METADATA") or self.read("PKG-INFO") or self.read("")
        # Only the head of the file: parsing every package's long description takes a third of a second.
        self.head = HeaderParser().parsestr(text.partition("\n\n")[0])
        self.name: str = canonicalize_name(self.head.get("Name", "").strip())
        self.version: str = self.head.get("Version", "").strip()

    @cached_property
    def requirements(self) -> list[Requirement]:
        found = []
        for line in self.head.get_all("Requires-Dist") or metadata.PathDistribution(self.info).requires or ():
            with suppress(InvalidRequirement):  # As old releases have, and installers let through.
                found.append(Requirement(line))
        return found

    @cached_property
    def paths(self) -> list[str]:
        """The paths of its files, relative to `site`. Without a RECORD, the paths of its top-level packages."""
        if record := self.read("RECORD"):
            return [row[0] for row in csv.reader(record.splitlines()) if row]
        tops = self.read("top_level.txt").split() or [self.name.replace("-", "_")]
        return [self.info.name, *(path for top in tops for path in (top, f"{top}.py") if (self.site / path).exists())]

    @cached_property
    def origin(self) -> Origin:
        if self.info.suffix == ".egg-info" and not is_site(self.site):  # As `setup.py develop` leaves it.
            return Origin(self.site.resolve().as_uri(), dir_info={"editable": True})
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(self.read("direct_url.json"), type=Origin)
        return Origin()

    @property
    def source_folder(self) -> Path | None:
        return None if self.origin.dir_info is None else self.origin.path

    @cached_property
    def source_roots(self) -> list[Path]:
        """The folders within `source_folder` that its packages may come from."""
        if (folder := self.source_folder) is None:
            return []
        names = {*self.read("top_level.txt").split(), *(path.partition("/")[0] for path in self.paths)}
        tops = filter(str.isidentifier, names - {"__pycache__"})
        usual = [folder / "src", folder]
        unfound = sorted(top for top in tops if not any((each / top).exists() for each in usual))
        return [*usual, *(each.parent for top in unfound for each in sorted(folder.glob(f"*/{top}/")))]

    @property
    def is_project(self) -> bool:
        """The user's own code, which no index is asked for."""
        folder, editable = self.source_folder, (self.origin.dir_info or {}).get("editable")
        return bool(editable or (folder and Path.cwd().resolve().is_relative_to(folder)))

    def read(self, name: str) -> str:
        with suppress(OSError):
            return (self.info / name).read_text("utf-8", "replace")
        return ""


def installed_in(folders: Iterable[Path]) -> dict[str, Distribution]:
    """By name. Of two copies of a package, the one that an import would find counts.

    But the `.egg-info` that an install leaves in its source folder is no copy.
    """
    found: dict[str, Distribution] = {}
    for each in map(Distribution, _metadata_in(folders)):
        first = found.get(each.name)
        is_left_over = first and first.info.suffix == ".egg-info" and first.site.resolve() in each.source_roots
        if each.name and each.version and (first is None or is_left_over):
            found[each.name] = each
    return found


def _metadata_in(folders: Iterable[Path]) -> Iterator[Path]:
    for folder in folders:
        for pattern in ("*.dist-info", "*.egg-info", "EGG-INFO"):
            with suppress(OSError):
                yield from sorted(folder.glob(pattern))


def is_site(folder: Path) -> bool:
    return folder.name in SITE_NAMES or any(folder.glob("*.dist-info"))
