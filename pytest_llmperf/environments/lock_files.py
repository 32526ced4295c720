"""The lock files of uv, Poetry, PDM and Pipenv, and pylock.toml.

`uv export` refuses extras that conflict, as builds of torch do, and `packaging.pylock` a wheel that has no hash.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pytest_llmperf.environments.indexes import Indexes

_POETRY_KEYS = {"git": "git", "url": "url", "file": "path", "directory": "path", "legacy": "index"}
_PYPI = re.compile(r"https://pypi\.(python\.)?org/simple/?")


def from_json(document: dict[str, Any], folder: Path, indexes: Indexes) -> list[Requirement]:
    """Pipfile.lock, or a package list from the folder of baselines."""
    if "packages" in document:
        return [Requirement(f"{name}=={version}") for name, version in document["packages"].items() if name != "python"]
    urls = {source.get("name"): source["url"] for source in document.get("_meta", {}).get("sources", ())}
    entries = (document["default"] | document.get("develop", {})).items()
    named = (each | {"name": name, "index": urls.get(each.get("index", ""))} for name, each in entries)
    return [found for entry in named for found in _locked(entry, folder, indexes)]


def from_toml(document: dict[str, Any], folder: Path, indexes: Indexes) -> list[Requirement]:
    entries = map(_flattened, document.get("package") or document["packages"])
    return [found for entry in entries for found in _locked(entry, folder, indexes)]


def address_of(place: str, folder: Path) -> str:
    """A path starts at the file's `folder`, or else at the working directory, as for a copy kept elsewhere."""
    if "://" in place:
        return place
    path = Path(place.removeprefix("file:"))
    return (folder / path if (folder / path).exists() else path).resolve().as_uri()


def _flattened(entry: dict[str, Any]) -> dict[str, Any]:
    """With the keys of PDM and Pipenv, which have no table for the source."""
    key = next((key for key in ("source", "vcs", "archive", "directory") if key in entry), "")
    source = dict(entry.get(key, {}))
    if kind := source.get("type"):
        place = source.pop("url", None) or source.pop("path")
        source[kind if key == "vcs" else _POETRY_KEYS[kind]] = place
    return {name: value for name, value in entry.items() if name != key} | source


def _locked(entry: dict[str, Any], folder: Path, indexes: Indexes) -> Iterator[Requirement]:
    """Nothing for the user's own project. A package's index is added to `indexes`."""
    name, place = entry["name"], next(filter(None, map(entry.get, ("url", "file", "path", "directory"))), None)
    subdirectory = entry.get("subdirectory")
    if vcs := next((vcs for vcs in ("git", "hg", "svn", "bzr") if vcs in entry), None):
        repository, _, commit = entry[vcs].partition("#")
        repository, _, query = re.sub(r"^(\w+@[\w.-]+):", r"ssh://\1/", repository).partition("?")
        commit = next(
            filter(None, [commit, *map(entry.get, ("commit-id", "resolved_reference", "revision", "ref"))]), ""
        )
        if not commit:
            raise ValueError(f"{name} has no commit")
        subdirectory = parse_qs(query).get("subdirectory", [subdirectory])[0]
        wanted = f" @ {vcs}+{address_of(repository.removeprefix(f'{vcs}+'), folder)}@{commit}"
    elif place in (".", "./") or any(map(entry.get, ("editable", "develop", "virtual"))):
        return
    elif place:
        wanted = f" @ {address_of(place.replace('file:///${PROJECT_ROOT}/', ''), folder)}"
    else:
        wanted, index = f"=={entry['version'].lstrip('=')}", entry.get("index") or entry.get("registry")
        if index and not _PYPI.fullmatch(index):  # The user's settings may name a mirror of that.
            indexes.locked[canonicalize_name(name) + wanted] = address_of(index, folder)
    markers = entry.get("marker") or entry.get("markers")
    either = entry.get("resolution-markers") or (markers.values() if isinstance(markers, dict) else [markers])
    marker = " or ".join(f"({each})" for each in either if each)
    on_platform = marker and not re.search(r"\b(extras?|dependency_groups)\b", marker)
    fragment = f"#subdirectory={subdirectory}" if subdirectory else ""
    yield Requirement(f"{name}{wanted}{fragment}{f' ; {marker}' if on_platform else ''}")
