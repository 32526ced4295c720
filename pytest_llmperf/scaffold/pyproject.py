"""What pyproject.toml and a lock file list."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, field
from packaging.utils import canonicalize_name

from pytest_llmperf.machine.text_files import BadFileError, read_text

_T = TypeVar("_T")


class _Metadata(Struct, rename="kebab"):
    dependencies: list[str] = []
    optional_dependencies: dict[str, list[str]] = {}


class _PoetryGroup(Struct):
    dependencies: dict[str, Any] = {}


class _Poetry(Struct, rename="kebab"):
    dependencies: dict[str, Any] = {}
    dev_dependencies: dict[str, Any] = {}
    extras: dict[str, list[str]] = {}
    group: dict[str, _PoetryGroup] = {}


class _Tools(Struct):
    poetry: _Poetry | None = None
    uv: dict[str, Any] | None = None
    setuptools: dict[str, Any] = {}


class Pyproject(Struct, rename="kebab"):
    project: _Metadata | None = None
    build_system: dict[str, Any] = {}
    dependency_groups: dict[str, list[Any]] = {}
    tool: _Tools = field(default_factory=_Tools)

    @property
    def required(self) -> set[str]:
        poetry = self.tool.poetry or _Poetry()
        always = _names(poetry.dependencies).difference(*self.extras.values()) | _names(poetry.dev_dependencies)
        return always | _names((self.project or _Metadata()).dependencies)

    @property
    def extras(self) -> dict[str, set[str]]:
        extras = (self.tool.poetry or _Poetry()).extras | (self.project or _Metadata()).optional_dependencies
        return {name: _names(listed) for name, listed in extras.items()}

    @property
    def groups(self) -> dict[str, set[str]]:
        of_poetry = {name: _names(each.dependencies) for name, each in (self.tool.poetry or _Poetry()).group.items()}
        return of_poetry | {name: _names(listed) for name, listed in self.dependency_groups.items()}


class _Locked(Struct):
    name: str


class _Lock(Struct):
    package: list[_Locked] = []


def read(folder: Path) -> Pyproject:
    path = folder / "pyproject.toml"
    return _decode(path, Pyproject) if path.is_file() else Pyproject()


def locked(path: Path) -> set[str]:
    """The packages in uv.lock or poetry.lock."""
    return _names(each.name for each in _decode(path, _Lock).package)


def _decode(path: Path, kind: type[_T]) -> _T:
    try:
        return msgspec.toml.decode(read_text(path), type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise BadFileError(path, None, f"cannot be read: {error!s:.200}. Correct it, and run this again.") from None


def _names(requirements: Iterable[object]) -> set[str]:
    """A group's table, which includes another group, names none."""
    starts = (re.match(r"\s*([\w.-]+)", each) for each in requirements if isinstance(each, str))
    return {canonicalize_name(start[1]) for start in starts if start}
