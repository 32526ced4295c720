"""Whose a file is: the project's, a package's, the machine's, or nobody's that we know."""

import os
import re
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from pathlib import Path

from pytest_llmperf.machine import caches
from pytest_llmperf.machine.distribution import SITE_NAMES
from pytest_llmperf.records import privacy

OURS = Path(__file__).resolve().parents[2]
# What tools keep for themselves.
_OF_TOOLS = re.compile(
    r"\.(git\w*|hg|llmperf|hypothesis|tox|nox|(pytest|mypy|ruff)_cache|coverage.*)"
    rf"|.*\.(pyc|dist-info|egg-info)|_version\.py|{'|'.join(SITE_NAMES)}"
)
_OF_THE_MACHINE = re.compile(
    r"/(usr(?!/local)|lib\w*|s?bin|etc|proc|sys|dev|run|nix|System|memfd:.*)(/|$)|.*/(cuda[\d.-]*|nvidia|libpython[^/]*)(/|$)"
)
_OF_KEYS = re.compile(r"\.netrc|id_[a-z0-9]+|.*\.(pem|key|p12)")
_BYTECODE = re.compile(r"(__pycache__[/\\])?([^/\\.]+)\.[^/\\]*pyc$")


@cache
def work_tree(root: Path) -> Path:
    return next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)


def relative(path: Path, root: Path) -> str:
    return os.path.relpath(path, root).replace(os.sep, "/")


def is_environment(folder: str | Path) -> bool:
    return any(os.path.exists(f"{folder}/{mark}") for mark in ("pyvenv.cfg", "conda-meta"))


def holds_no_input(folder: str) -> bool:
    """Whether a folder within the project is a tool's, a cache or an environment, and so holds no input of a test."""
    is_of_a_tool = _OF_TOOLS.fullmatch(os.path.basename(folder)) or folder.endswith("/.cache/huggingface")
    return bool(is_of_a_tool) or folder in _not_inputs() or is_environment(folder)


def source_of(path: str, prefix: str | None) -> str:
    """A module that has bytecode is loaded without its source being opened. `prefix` is PYTHONPYCACHEPREFIX."""
    return _BYTECODE.sub(r"\2.py", path.removeprefix(prefix or "")) if path.endswith(".pyc") else path


def may_hold_keys(path: str) -> bool:
    """Even a digest of such a file is not stored."""
    name = os.path.basename(path)
    is_named_so = _OF_KEYS.fullmatch(name) or privacy.may_be_secret(name.lstrip(".").partition(".")[0], "")
    return bool(is_named_so) and not (name.endswith(".py") or is_program(path))


def is_program(path: str | Path) -> bool:
    """Whether a file is a program or a library, by its first bytes. Some file systems mark every file as executable."""
    with suppress(OSError), open(path, "rb") as file:
        return file.read(4).startswith((b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe", b"MZ\x90", b"#!"))
    return False


@cache
def in_project(path: str, root: Path) -> str | None:
    """The file's path relative to `root`, which is pytest's rootdir. `None` if it is not a file of the project."""
    folder, name = os.path.split(path)
    place = _project_folder(folder, root)
    return relative(place / name, root) if place and name.isprintable() and not _OF_TOOLS.fullmatch(name) else None


def is_of_the_machine(path: str) -> bool:
    """Whether a file belongs to the system, the GPU's driver or Python itself."""
    return bool(_OF_THE_MACHINE.match(path)) or path.startswith(_of_python())


@cache
def is_outside(folder: str, *roots: Path) -> bool:
    """Whether its files are neither the project's nor an environment's, the machine's, ours or a cache's."""
    real = Path(os.path.realpath(folder))
    if is_of_the_machine(f"{real}/"):
        return False
    is_known = any(each.is_relative_to(work_tree(root)) for each in (Path(folder), real) for root in roots)
    return not (is_known or any(str(each) in _not_inputs() or is_environment(each) for each in (real, *real.parents)))


@cache
def _project_folder(text: str, root: Path) -> Path | None:
    """A link within the project keeps its name, wherever it leads."""
    top, folder = work_tree(root), Path(os.path.normpath(text))
    if folder.is_absolute() and not folder.is_relative_to(top):
        folder = Path(os.path.realpath(folder))
    for each in (folder, *folder.parents) if folder.is_relative_to(top) else ():
        if root.is_relative_to(each):
            return folder
        if holds_no_input(str(each)):
            break
    return None


@cache
def _not_inputs() -> set[str]:
    return {str(each) for each in (OURS, Path(sys.base_prefix).resolve(), *caches.every())} - {"/usr/local"}


@cache
def _of_python() -> tuple[str, ...]:
    folders = (os.path.realpath(each) for each in (sysconfig.get_path("stdlib"), sys.prefix, sys.base_prefix))
    return tuple(f"{each}/" for each in folders if each != "/usr/local")
