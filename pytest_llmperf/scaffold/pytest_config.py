"""The file that pytest takes its settings from, and adding ours to it with every other byte kept."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import iniconfig
import msgspec

from pytest_llmperf.machine.text_files import BadFileError

_INI_OPTIONS = ("tool", "pytest", "ini_options")
# In pytest's order. A file that is named after pytest counts even if it is empty.
_PLACES = (
    *((name, ("pytest",)) for name in ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini")),
    ("pyproject.toml", _INI_OPTIONS),
    ("pyproject.toml", ("tool", "pytest")),
    ("tox.ini", ("pytest",)),
    ("setup.cfg", ("tool:pytest",)),
)


@dataclass(frozen=True)
class PytestConfig:
    path: Path
    table: tuple[str, ...]
    text: str

    @property
    def values(self) -> dict[str, Any]:
        return _table(_parse(self.path, self.text), self.table) or {}

    def words(self, key: str) -> list[str]:
        value = self.values.get(key, [])
        return list(map(str, value)) if isinstance(value, list) else [w.strip("\"'") for w in str(value).split()]

    def with_added(self, settings: Mapping[str, str]) -> str | None:
        """`None` where lines cannot be put in, as into an inline table."""
        end = "\r\n" if "\r\n" in self.text else "\n"
        quote = '"' * (self.path.suffix == ".toml")
        lines = "".join(f"{key} = {quote}{value}{quote}{end}" for key, value in settings.items())
        name = r"[ \t]*\.[ \t]*".join(f"[\"']?{re.escape(part)}[\"']?" for part in self.table)
        text = self.text + end * (self.text[-1:] not in ("", "\n"))
        headers = re.finditer(rf"^\ufeff?[ \t]*\[[ \t]*{name}[ \t]*\].*\n", text, re.MULTILINE)
        attempts = [text[: header.end()] + lines + text[header.end() :] for header in headers]
        attempts.append(f"{text}{end * bool(text)}[{'.'.join(self.table)}]{end}{lines}")
        wanted = table = _parse(self.path, self.text)
        for part in self.table:
            table = table.setdefault(part, {})
            if not isinstance(table, dict):
                return None
        table.update(settings)
        # A header may stand inside a string, so only the file's meaning shows that nothing else has changed.
        for attempt in attempts:
            with suppress(BadFileError):
                if _parse(self.path, attempt) == wanted:
                    return attempt
        return None


def found_in(folder: Path) -> PytestConfig | None:
    for name, table in _PLACES:
        if (path := folder / name).is_file():
            text = _read(path)
            found = _table(_parse(path, text), table)
            if "pytest" in name or found or (found is not None and table != _INI_OPTIONS[:2]):
                return PytestConfig(path, table, text)
    return None


def new_in(folder: Path) -> PytestConfig:
    """For a project that has no settings for pytest. Ours fix its rootdir, where the ids of baselines start."""
    if (path := folder / "pyproject.toml").is_file():
        return PytestConfig(path, _INI_OPTIONS, _read(path))
    return PytestConfig(folder / "pytest.ini", ("pytest",), "")


def _read(path: Path) -> str:
    """As strictly as pytest, and with its line ends."""
    try:
        return path.read_bytes().decode()
    except UnicodeError:
        raise BadFileError(path, None, "not UTF-8, so pytest cannot read it. Save it as UTF-8.") from None
    except OSError as error:
        raise BadFileError(path, None, f"cannot be read ({error.strerror}). Check its permissions.") from None


def _parse(path: Path, text: str) -> dict[str, Any]:
    text = text.removeprefix("\ufeff")
    try:
        if path.suffix == ".toml":
            return msgspec.toml.decode(text, type=dict[str, Any])
        return {name: dict(keys) for name, keys in iniconfig.IniConfig(str(path), text).sections.items()}
    except iniconfig.ParseError as error:
        raise BadFileError(path, error.lineno + 1, f"{error.msg:.100}. Correct it, and run this again.") from None
    except msgspec.DecodeError as error:
        raise BadFileError(path, None, f"not valid TOML: {error!s:.200}. Correct it, and run this again.") from None


def _table(document: Any, names: tuple[str, ...]) -> dict[str, Any] | None:
    for name in names:
        document = document.get(name) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else None
