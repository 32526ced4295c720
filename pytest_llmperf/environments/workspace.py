"""Our folders in the user's cache. Nothing is built in the project, or in the user's environment."""

import os
import platform
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from pytest_llmperf.environments import kept_releases
from pytest_llmperf.environments.linking import bytecode_of
from pytest_llmperf.machine import user_cache
from pytest_llmperf.records.errors import InputError

_BYTECODE, _TEMPORARY = "bytecode", "temporary-"


@dataclass(frozen=True)
class Workspace:
    cache: Path
    """Outlasts the command."""
    scratch: Path
    """Is removed when the command ends."""

    @property
    def bytecode(self) -> Path:
        return self.cache / _BYTECODE

    @property
    def releases(self) -> Path:
        return self.cache / "packages"

    @property
    def builds(self) -> Path:
        return self.cache / "builds"

    @property
    def extensions(self) -> Path:
        return self.cache / "torch-extensions"

    def new_temporary_folder(self) -> Path:
        """Among the user's own, so that it is as fast, and short enough for the path of a socket."""
        folder = Path(tempfile.mkdtemp(prefix="llmperf-")).resolve()
        (self.scratch / f"{_TEMPORARY}{folder.name}").symlink_to(folder)
        return folder

    def new_folder(self, kind: str) -> Path:
        return Path(tempfile.mkdtemp(prefix=f"{kind}-", dir=self.scratch))

    def discard(self, folder: Path) -> None:
        for each in (*map(Path.resolve, folder.glob(f"{_TEMPORARY}*")), folder, bytecode_of(folder, self.bytecode)):
            shutil.rmtree(each, ignore_errors=True)


def bytecode_folder() -> Path:
    return _cache() / _BYTECODE


@contextmanager
def opened() -> Iterator[Workspace]:
    cache = _cache()
    try:
        (cache / "running").mkdir(parents=True, exist_ok=True)
        (cache / ".gitignore").write_text("*\n")  # CI often keeps the cache inside the checkout.
        workspace = Workspace(cache, Path(tempfile.mkdtemp(prefix=f"{_host()}{os.getpid()}-", dir=cache / "running")))
    except OSError as error:
        raise InputError(f"Cannot write to {cache} ({error.strerror}). Set XDG_CACHE_HOME to another folder.") from None
    try:
        _discard_abandoned(workspace)
        yield workspace
    finally:
        workspace.discard(workspace.scratch)
        kept_releases.trim([workspace.releases, workspace.builds, workspace.extensions], workspace.bytecode)


def _cache() -> Path:
    return user_cache.folder("bisect").resolve()


def _discard_abandoned(workspace: Workspace) -> None:
    """What a command that was killed left behind."""
    for folder in workspace.scratch.parent.glob(f"{_host()}*"):
        owner = folder.name.removeprefix(_host()).partition("-")[0]
        if owner.isdecimal() and not psutil.pid_exists(int(owner)):
            workspace.discard(folder)


def _host() -> str:
    """Machines can share a home folder, and each knows only its own processes."""
    return f"{zlib.crc32(platform.node().encode()):08x}-"
