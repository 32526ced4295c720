"""Requirements, as words of a command line and in pip's files.

`uv pip compile` would turn a range into its newest release, and refuse an installed build that no index has.
"""

import json
import os
import re
import shlex
from argparse import ArgumentError, ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import dataclass, field
from http.client import HTTPException
from pathlib import Path
from urllib.parse import unquote, urljoin
from urllib.request import urlopen

import msgspec
from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from pytest_llmperf.environments import lock_files
from pytest_llmperf.environments.indexes import Indexes
from pytest_llmperf.machine.text_files import BadFileError, read_text
from pytest_llmperf.records.limits import MAX_FILE_BYTES
from pytest_llmperf.records.scrubbing import scrub

ARCHIVES = (".whl", ".tar.gz", ".zip")
UNNAMED = "unnamed.address"
"""Stands for the name of what lies at an address, until it is fetched."""
_ADDRESS = re.compile(r"(?![\w.-]+\s*(?:\[[^]]*\])?\s*@)(.+?)(\[[\w,. -]*\])?(\s*;.*)?")
_DOWNLOAD_S = 30
_EGG = re.compile(r"[#&]egg=([\w.-]+)")
_TOML = re.compile(r"^\s*\[\[packages?\]\]", re.MULTILINE)
_KINDS = "Give a requirements file, uv.lock, poetry.lock, pdm.lock, pylock.toml or Pipfile.lock."
# The other options change nothing.
_OPTIONS = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
for _names in ("--requirement -r", "--constraint -c", "--index-url -i", "--extra-index-url", "--find-links -f"):
    _OPTIONS.add_argument(*_names.split(), action="append", default=[])
_OPTIONS.add_argument("--trusted-host", action="append", default=[])
_OPTIONS.add_argument("--editable", "-e", default="")
_OPTIONS.add_argument("--no-index", action="store_true")


@dataclass
class Listed:
    requirements: list[Requirement] = field(default_factory=list)
    constraints: list[Requirement] = field(default_factory=list)
    """They bind only packages that are there anyway."""


def parse(text: str, folder: Path) -> Requirement:
    """Also an archive's path, which starts at `folder`, or the address of an archive or a repository."""
    found = _ADDRESS.fullmatch(text)
    if not (found and _is_fetchable(found[1])):
        return Requirement(text)
    place, extras, marker = found.groups("")
    file, egg = unquote(re.sub(r"[?#].*", "", place)).rpartition("/")[2], _EGG.search(place)
    name = egg[1] if egg else parse_wheel_filename(file)[0] if file.endswith(".whl") else UNNAMED
    return Requirement(f"{name}{extras} @ {lock_files.address_of(place, folder)} {marker}".strip())


def read(path: Path, indexes: Indexes) -> Listed:
    """The file's own indexes are added to `indexes`."""
    text = read_text(path)
    try:
        if text.lstrip().startswith("{"):
            return Listed(lock_files.from_json(json.loads(text), path.parent, indexes))
        if _TOML.search(text) or path.suffix == ".toml":
            # These locks cover every platform and group, so only what is installed, or needed by that, is taken.
            return Listed(constraints=lock_files.from_toml(msgspec.toml.decode(text), path.parent, indexes))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else scrub(str(error)).partition("\n")[0]
        raise BadFileError(path, None, f"not a lock file that can be read ({cause:.200}). {_KINDS}") from None
    listed = Listed()
    _read_lines(path, text, indexes, listed, listed.requirements, ())
    return listed


def _is_fetchable(place: str) -> bool:
    is_repository = re.match(r"(git|hg|svn|bzr)(\+\w+)?://", place) or ("://" in place and _EGG.search(place))
    return bool(is_repository) or re.sub(r"[?#].*", "", place).endswith(ARCHIVES)


def _read_lines(
    place: Path | str,
    content: str,
    indexes: Indexes,
    listed: Listed,
    into: list[Requirement],
    above: tuple[Path | str, ...],
) -> None:
    """`place` is a file, or an address as text."""
    path, identity = (
        (place, place.resolve()) if isinstance(place, Path) else (Path(_host(place).partition("://")[2]), place)
    )
    if identity in above:
        raise BadFileError(path, None, "includes itself. Remove that -r or -c line.")
    for number, line in _logical_lines(content):
        text, *rest = re.split(r"(?:^|\s+)(?=--?[A-Za-z])", line, maxsplit=1)
        try:
            options = _OPTIONS.parse_known_args(shlex.split("".join(rest).replace("\\", "/")))[0]
            text = text or options.editable
            is_folder = (options.editable and "://" not in text) or (
                text.startswith((".", "/", "file:")) and not _is_fetchable(re.split(r"\s*[;\[]", text)[0])
            )
            if text and not is_folder:  # A folder is the user's project.
                into.append(parse(text, path.parent))
        except (ValueError, ArgumentError):
            raise BadFileError(
                path, number, f"{scrub(line, is_ours=True)!r:.80} is not a requirement. {_KINDS}"
            ) from None
        _take_indexes(options, path.parent, indexes)
        for names, target in ((options.requirement, into), (options.constraint, listed.constraints)):
            for name in names:
                included = urljoin(str(place), name) if "://" in name or isinstance(place, str) else place.parent / name
                lines = read_text(included) if isinstance(included, Path) else _download(included, path, number)
                _read_lines(included, lines, indexes, listed, target, (*above, identity))


def _host(address: str) -> str:
    return scrub(address, paths=False, is_ours=True)


def _download(address: str, path: Path, number: int) -> str:
    try:
        with urlopen(address, timeout=_DOWNLOAD_S) as response:
            return str(response.read(MAX_FILE_BYTES), "utf-8-sig")
    except (OSError, ValueError, HTTPException):
        advice = "Download it, and name the copy."
        raise BadFileError(
            path,
            number,
            f"includes a file from {_host(address)} that cannot be read. {advice}",
        ) from None


def _logical_lines(content: str) -> Iterator[tuple[int, str]]:
    line = ""
    for number, text in enumerate([*content.split("\n"), ""], 1):
        line += re.sub(r"(^|\s)#.*", "", text).rstrip()
        if line.endswith("\\"):
            line = line[:-1]
        elif line:
            yield number, re.sub(r"\$\{([A-Z0-9_]+)\}", lambda name: os.environ.get(name[1], name[0]), line.strip())
            line = ""


def _take_indexes(options: Namespace, folder: Path, indexes: Indexes) -> None:
    indexes.index_url = [indexes.index_url, *options.index_url][-1]
    indexes.extra_index_urls += options.extra_index_url
    indexes.find_links += [str(folder / link) if (folder / link).exists() else link for link in options.find_links]
    indexes.trusted_hosts += options.trusted_host
    indexes.no_index |= options.no_index
