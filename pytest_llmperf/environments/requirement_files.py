"""Requirements, as words of a command line, in pip's files, and in the lock files of other tools."""

import json
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidSdistFilename, InvalidWheelFilename, parse_sdist_filename, parse_wheel_filename

from pytest_llmperf.environments.indexes import Indexes, redacted
from pytest_llmperf.machine.text_files import BadFileError, read_text

ARCHIVES = (".whl", ".tar.gz", ".zip")
_OPTION = re.compile(r"(--[a-z-]+|-[a-z])[=\s]*(.*)")
_EGG = re.compile(r"[#&]egg=([\w.-]+)")
_TOML = re.compile(r"^\s*\[\[packages?\]\]", re.MULTILINE)
_KINDS = "Give a requirements file, uv.lock, poetry.lock, pdm.lock, pylock.toml or Pipfile.lock."


@dataclass
class Listed:
    requirements: list[Requirement] = field(default_factory=list)
    constraints: list[Requirement] = field(default_factory=list)
    """They bind only packages that are there anyway."""


def parse(text: str, folder: Path) -> Requirement:
    """Also an archive's path, which starts at `folder`, or its address."""
    if "://" in text and (egg := _EGG.search(text)) and not re.match(r"[\w.\[\],-]+\s*@", text):
        return Requirement(f"{egg[1]} @ {text}")
    if text.endswith(ARCHIVES) and not re.match(r"[\w.\[\],-]+\s*@", text):
        file = text.rpartition("/")[2].replace("%2B", "+")
        try:
            name = (parse_wheel_filename if file.endswith(".whl") else parse_sdist_filename)(file)[0]
        except (InvalidWheelFilename, InvalidSdistFilename):
            raise InvalidRequirement(text) from None
        return Requirement(f"{name} @ {text if '://' in text else (folder / text).resolve().as_uri()}")
    return Requirement(text)


def read(path: Path, indexes: Indexes) -> Listed:
    """The file's own index options are added to `indexes`."""
    text = read_text(path)
    if not (text.lstrip().startswith("{") or _TOML.search(text) or path.suffix == ".toml"):
        listed = Listed()
        _read_lines(path, indexes, listed, listed.requirements, ())
        return listed
    try:
        return _from_json(json.loads(text)) if text.lstrip().startswith("{") else _from_toml(msgspec.toml.decode(text))
    except (ValueError, msgspec.DecodeError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else redacted(str(error)).partition("\n")[0]
        raise BadFileError(path, None, f"not a lock file that can be read ({cause:.200}). {_KINDS}") from None


def _read_lines(path: Path, indexes: Indexes, listed: Listed, into: list[Requirement], above: tuple[Path, ...]) -> None:
    if path.resolve() in above:
        raise BadFileError(path, None, "includes itself. Remove that -r or -c line.")
    for number, line in _logical_lines(path):
        try:
            if option := _OPTION.fullmatch(line):
                name, value = option[1], "".join(shlex.split(option[2].replace("\\", "/"))[:1])
                if name in ("-r", "--requirement", "-c", "--constraint"):
                    target = listed.constraints if name in ("-c", "--constraint") else into
                    _read_lines(path.parent / value, indexes, listed, target, (*above, path.resolve()))
                else:
                    _take_option(name, value, path.parent, indexes)
            elif line.endswith(ARCHIVES) or not line.startswith((".", "/", "file:")):  # A folder is the user's project.
                into.append(parse(re.split(r"\s+--", line)[0], path.parent))
        except BadFileError:
            raise
        except ValueError:
            raise BadFileError(path, number, f"{redacted(line)!r:.80} is not a requirement. {_KINDS}") from None


def _logical_lines(path: Path) -> Iterator[tuple[int, str]]:
    line = ""
    for number, text in enumerate([*read_text(path).split("\n"), ""], 1):
        line += re.sub(r"(^|\s)#.*", "", text).strip()
        if line.endswith("\\"):
            line = line[:-1]
        elif line:
            yield number, re.sub(r"\$\{([A-Z0-9_]+)\}", lambda name: os.environ.get(name[1], name[0]), line.strip())
            line = ""


def _take_option(name: str, value: str, folder: Path, indexes: Indexes) -> None:
    """The rest, `-e` among them, change nothing: an editable package stays as it is installed."""
    if name in ("-i", "--index-url"):
        indexes.index_url = value
    elif name == "--extra-index-url":
        indexes.extra_index_urls.append(value)
    elif name in ("-f", "--find-links"):
        indexes.find_links.append(str(folder / value) if (folder / value).exists() else value)
    elif name == "--trusted-host":
        indexes.trusted_hosts.append(value)
    elif name == "--no-index":
        indexes.no_index = True


def _from_json(document: dict[str, Any]) -> Listed:
    """Pipfile.lock, or a package list from the folder of baselines."""
    if "packages" in document:
        versions = document["packages"].items()
        return Listed([Requirement(f"{name}=={version}") for name, version in versions if name != "python"])
    entries = (document["default"] | document.get("develop", {})).items()
    return Listed([_locked(name, each["version"], each.get("markers")) for name, each in entries if "version" in each])


def _from_toml(document: dict[str, Any]) -> Listed:
    """These locks cover every platform and group, so only what is installed, or needed by that, is taken."""
    locked = []
    for entry in document.get("package") or document["packages"]:
        source = entry.get("source", {})
        if "directory" in entry or source.keys() & {"editable", "virtual", "directory"} or "version" not in entry:
            continue
        markers = entry.get("marker") or entry.get("markers")
        either = entry.get("resolution-markers") or (markers.values() if isinstance(markers, dict) else [markers])
        marker = " or ".join(f"({each})" for each in either if each)
        if git := source.get("git"):
            locked.append(_locked(entry["name"], " @ git+" + re.sub(r"(\?[^#]*)?#", "@", git), marker))
        else:
            locked.append(_locked(entry["name"], f"=={entry['version']}", marker))
    return Listed(constraints=locked)


def _locked(name: str, version: str, marker: str | None) -> Requirement:
    on_platform = marker and not re.search(r"\b(extras?|dependency_groups)\b", marker)
    return Requirement(f"{name}{version} ; {marker}" if on_platform else f"{name}{version}")
