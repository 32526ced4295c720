"""A project's installer, and the commands that install the project on a runner."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from packaging.utils import canonicalize_name

from pytest_llmperf.environments import requirement_files
from pytest_llmperf.environments.distributions import OURS
from pytest_llmperf.environments.indexes import Indexes
from pytest_llmperf.machine import packages
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.scaffold import pyproject
from pytest_llmperf.scaffold.project import Project
from pytest_llmperf.scaffold.pyproject import Pyproject

Installer = Literal["pip", "uv", "poetry"]
_Part = tuple[Literal["extra", "group", "file"], str]
"""An optional list of dependencies."""


@dataclass(frozen=True)
class Dependencies:
    installer: Installer
    commands: list[list[str]]
    """For the project's folder, in an active environment. They remove nothing from it."""
    files: list[Path]
    """Those that the commands read."""
    names: set[str]
    """The packages that the commands are known to bring."""
    discovers_packages: bool = False
    """setuptools builds the project, and guesses its package among its top folders."""


def of(project: Project, engine: Collection[str]) -> Dependencies:
    """Of extras, groups and further files, only those are taken that the test needs, since others may conflict."""
    folder, wanted = project.folder, [*engine, OURS, "pytest"]
    listed = pyproject.read(folder)
    if lock := _uv_lock(project):
        return _by_uv(project, listed, wanted, lock)
    if listed.tool.poetry is not None or (folder / "poetry.lock").is_file():
        return _by_poetry(project, listed, wanted)
    return _by_pip(project, listed, wanted)


def pip_install(installer: Installer) -> list[str]:
    return ["uv", "pip", "install"] if installer == "uv" else ["pip", "install"]


def _uv_lock(project: Project) -> Path | None:
    """A member of a workspace has none of its own."""
    for folder in (project.folder, *project.folder.parents):
        is_there = folder.is_relative_to(project.top) and (folder / "uv.lock").is_file()
        if is_there and (folder == project.folder or _is_workspace(folder)):
            return folder / "uv.lock"
    return None


def _is_workspace(folder: Path) -> bool:
    return "workspace" in (pyproject.read(folder).tool.uv or {})


def _by_uv(project: Project, listed: Pyproject, wanted: list[str], lock: Path) -> Dependencies:
    parts, names = _needed(_parts(listed), listed.required, wanted)
    command = ["uv", "sync", "--active", "--inexact", *["--locked"] * (not project.ignores(lock))]
    command += ["--all-packages"] * _is_workspace(lock.parent)  # Any member may be the one that lists the engine.
    command += [f"--{kind}={name}" for kind, name in parts]
    discovers = bool(listed.build_system) and _discovers_packages(project, listed)
    files = [project.folder / "pyproject.toml", lock]
    return Dependencies("uv", [command], files, names | pyproject.locked(lock), discovers)


def _by_poetry(project: Project, listed: Pyproject, wanted: list[str]) -> Dependencies:
    parts, names = _needed(_parts(listed), listed.required, wanted)
    # Poetry fails on a project that has no package to install.
    command = ["poetry", "install", *["--no-root"] * (not _is_installed(project))]
    command += [f"--{'extras' if kind == 'extra' else 'with'}={name}" for kind, name in parts]
    files = [project.folder / "pyproject.toml"]
    if (lock := project.folder / "poetry.lock").is_file():
        files, names = [*files, lock], names | pyproject.locked(lock)
    return Dependencies("poetry", [command], files, names)


def _by_pip(project: Project, listed: Pyproject, wanted: list[str]) -> Dependencies:
    """Also for a project that uses `uv pip`."""
    folder, ours = project.folder, packages.distributions().get(OURS)
    uses_uv = listed.tool.uv is not None or (ours and ours.read("INSTALLER").strip() == "uv")
    installer: Installer = "uv" if uses_uv else "pip"
    files = ["requirements.txt"] * (folder / "requirements.txt").is_file()
    is_package = _is_installed(project) or (
        not files and (listed.project is not None or (folder / "setup.py").is_file())
    )
    optional = {part: names for part, names in _parts(listed).items() if is_package or part[0] != "extra"}
    for path in sorted({*folder.glob("*requirements*.txt"), *folder.glob("requirements/*.txt")}):
        with suppress(InputError):  # It may list the system's packages.
            optional["file", path.relative_to(folder).as_posix()] = _in_file(path)
    required = (listed.required if is_package else set()).union(*(_in_file(folder / name) for name in files))
    parts, names = _needed(optional, required, wanted)
    extras, groups, more = ([name for of, name in parts if of == kind] for kind in ("extra", "group", "file"))
    # One command for each file, since pip takes nothing else beside one that has hashes.
    arguments = [["-r", name] for name in files + more]
    arguments += [["-e", f".[{','.join(extras)}]" if extras else "."]] * is_package
    arguments += [["--upgrade", "pip"]] * bool(groups and installer == "pip")  # Groups came with pip 25.1.
    arguments += [[f"--group={name}"] for name in groups]
    read = [folder / name for name in (*files, *more, "pyproject.toml", "setup.py") if (folder / name).is_file()]
    commands = [pip_install(installer) + each for each in arguments]
    return Dependencies(installer, commands, read, names, is_package and _discovers_packages(project, listed))


def _parts(listed: Pyproject) -> dict[_Part, set[str]]:
    groups: dict[_Part, set[str]] = {("group", name): names for name, names in listed.groups.items()}
    return groups | {("extra", name): names for name, names in listed.extras.items()}


def _needed(optional: Mapping[_Part, set[str]], required: set[str], wanted: list[str]) -> tuple[list[_Part], set[str]]:
    """The optional lists that bring the `wanted` packages, and all packages that those lists and `required` name."""
    # A list for the CPU comes first, since GitHub's runners have no GPU.
    ranked = sorted(optional, key=lambda part: ("cpu" not in part[1], not re.search("test|dev", part[1])))
    parts, names = [], set(required)
    for name in wanted:
        if name not in names and (part := next((each for each in ranked if name in optional[each]), None)):
            parts.append(part)
            names |= optional[part]
    return parts, names


def _in_file(path: Path) -> set[str]:
    return {canonicalize_name(each.name) for each in requirement_files.read(path, Indexes()).requirements}


def _is_installed(project: Project) -> bool:
    return any(each.source_folder == project.folder for each in packages.distributions().values())


def _discovers_packages(project: Project, listed: Pyproject) -> bool:
    by_setuptools = str(listed.build_system.get("build-backend", "setuptools")).startswith("setuptools")
    return by_setuptools and not ((project.folder / "src").is_dir() or "packages" in listed.tool.setuptools)
