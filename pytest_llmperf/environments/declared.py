"""The lists of packages that a project's files declare."""

import ast
import configparser
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from packaging.requirements import Requirement
from packaging.version import Version

from pytest_llmperf.environments import requirement_files
from pytest_llmperf.environments.indexes import Indexes
from pytest_llmperf.environments.requirement_files import Listed
from pytest_llmperf.machine.text_files import BadFileError, read_text

_LOCKS = ("uv.lock", "poetry.lock", "pdm.lock", "pylock.toml", "pylock.*.toml", "Pipfile.lock", "requirements*.lock")
_SETTINGS = ("pyproject.toml", "setup.cfg", "setup.py", "Pipfile")
_TEXTS = ("*.txt", "*.in")
_STEMS = ("*requirements", "*constraints", "requirements/**/", "constraints/**/")
_USUAL = (*_LOCKS, *_SETTINGS, *(stem + text for stem in _STEMS for text in _TEXTS))
_LIST = re.compile(r"dependency-groups\..*|(project|tool\.(uv|pdm|hatch\.envs))\..*dependencies(\..*)?")
_TABLE = re.compile(r"tool\.poetry\..*dependencies|tool\.uv\.sources|(dev-)?packages")


def usual_files(folder: Path) -> Iterator[Path]:
    return (path for pattern in _USUAL for path in folder.glob(pattern) if path.is_file())


def may_declare(path: Path) -> bool:
    return any(map(path.match, (*_LOCKS, *_SETTINGS, *_TEXTS)))


def lists_in(path: Path, indexes: Indexes) -> dict[str, Listed]:
    """By name, where it has several, such as extras. The file's own indexes are added to `indexes`."""
    if path.name not in _SETTINGS:
        return {"": requirement_files.read(path, indexes)}
    reader = {".cfg": _in_setup_cfg, ".py": _in_setup_py}.get(path.suffix, _in_toml)
    try:
        return {name: Listed(list(_parsed(lines))) for name, lines in reader(read_text(path))}
    except (ValueError, TypeError, SyntaxError, RecursionError, configparser.Error):
        raise BadFileError(path, None, "its dependencies cannot be read. Also give the old pins as a SPEC.") from None


def _parsed(lines: Iterable[str]) -> Iterator[Requirement]:
    for line in lines:
        with suppress(ValueError):  # Such as a folder of the project's own.
            yield Requirement(line)


def _in_setup_cfg(text: str) -> Iterator[tuple[str, list[str]]]:
    parser = configparser.RawConfigParser(strict=False, inline_comment_prefixes="#")
    parser.read_string(text)
    for section in parser.sections():
        for key, value in parser.items(section):
            if section == "options.extras_require" or key.replace("-", "_") == "install_requires":
                yield f"{section}.{key}", value.split("\n" if "\n" in value else ";")


def _in_setup_py(text: str) -> Iterator[tuple[str, list[str]]]:
    """It is not run, so every string that gives a version counts."""
    strings = (node.value for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Constant))
    lines = (line for each in strings if isinstance(each, str) for line in each.splitlines())
    yield "", [line for line in lines if re.search(r"[<>=]\s*\d|@.*://", line)]


def _in_toml(text: str) -> Iterator[tuple[str, list[str]]]:
    """Those of the standards, and of uv, Poetry, PDM, Hatch and Pipenv."""
    waiting = list(msgspec.toml.decode(text).items())
    for name, value in waiting:
        if isinstance(value, list) and _LIST.fullmatch(name):
            yield name, [each for each in value if isinstance(each, str)]
        elif isinstance(value, dict) and _TABLE.fullmatch(name):
            yield name, list(_in_table(value))
        elif isinstance(value, dict):
            waiting += [(f"{name}.{key}", each) for key, each in value.items()]


def _in_table(table: Mapping[str, Any]) -> Iterator[str]:
    for name, choices in table.items():
        for choice in choices if isinstance(choices, list) else [choices]:
            entry = choice if isinstance(choice, dict) else {"version": choice}
            ref = next((f"@{entry[key]}" for key in ("rev", "ref", "tag", "branch") if key in entry), "")
            fragment = f"#subdirectory={entry['subdirectory']}" if "subdirectory" in entry else ""
            marker = entry.get("marker") or entry.get("markers")
            head, tail = f"{name}[{','.join(entry.get('extras', ()))}]", f" ; {marker}" if marker else ""
            if place := f"git+{entry['git']}{ref}" if "git" in entry else entry.get("url"):
                yield f"{head} @ {place}{fragment}{tail}"
            elif isinstance(entry.get("version"), str) and name != "python":
                yield f"{head}{_range(entry['version'])}{tail}"


def _range(text: str) -> str:
    """From Poetry's notation. Of alternatives, it is the range that spans them."""
    choices = [
        [clause for each in re.findall(r"([<>=!~^]*)\s*(\d[^\s,]*)", choice) for clause in _clauses(*each)]
        for choice in re.split(r"\|+", text)
    ]
    span = [each for each in choices[0] if each[0] == ">"] + [each for each in choices[-1] if each[0] == "<"]
    return ",".join(span if len(choices) > 1 else choices[0])


def _clauses(operator: str, version: str) -> list[str]:
    if operator not in ("^", "~"):
        return [f"{'==' if operator in ('', '=') else operator}{version}"]
    parts = Version(version.removesuffix(".*")).release
    first = next((place for place, part in enumerate(parts) if part), len(parts) - 1)
    *kept, raised = parts[: first + 1 if operator == "^" else 2]
    return [f">={version.removesuffix('.*')}", f"<{'.'.join(map(str, [*kept, raised + 1]))}"]
