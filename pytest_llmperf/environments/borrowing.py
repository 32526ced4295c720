"""Files of the working tree that no commit holds, such as models. A checkout gets copies, which it may change."""

import os
import shutil
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from pytest_llmperf.environments.commit_files import MAX_COPIED_BYTES
from pytest_llmperf.machine import user_cache
from pytest_llmperf.machine.distribution import SITE_NAMES
from pytest_llmperf.machine.inputs import places

# Past these, the rest is linked. What lies nearest the top is copied first.
_MOST_BYTES, _MOST_FILES = 4 * MAX_COPIED_BYTES, 5_000
_NOT_NEEDED = {"__pycache__", ".git", ".llmperf", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis"}
_OF_INSTALLERS = {"node_modules", ".tox", ".nox", *SITE_NAMES}


class Borrower:
    """From one folder to the same place in another. What is only linked, an old side can read and not change."""

    def __init__(self, source: Path, target: Path) -> None:
        self._source, self._target = source, target
        self._bytes_left, self._files_left = _MOST_BYTES, _MOST_FILES

    def add(self, names: Iterable[str], without: Collection[str] = ()) -> tuple[str, ...]:
        """Those that the target lacks. Returns each file that was copied, and each link."""
        waiting, added = deque(name.rstrip("/") for name in names), []
        while waiting:
            name = waiting.popleft()
            if name in without or _NOT_NEEDED.intersection(name.split("/")):
                continue
            with suppress(OSError):
                if (children := self._to_descend_into(name, len(waiting))) is not None:
                    (self._target / name).mkdir(parents=True, exist_ok=True)
                    waiting += (f"{name}/{child}" for child in children)
                elif not os.path.lexists(self._target / name):
                    self.put(name)
                    added.append(name)
        return tuple(added)

    def put(self, name: str) -> None:
        """In place of what the target has there."""
        source, target = self._source / name, self._target / name
        for folder in reversed(Path(name).parents[:-1]):
            _make_own(self._target / folder)
        target.unlink(missing_ok=True)
        real = source.resolve()
        if source.is_symlink():
            target.symlink_to(
                self._target / real.relative_to(self._source) if real.is_relative_to(self._source) else real
            )
        elif source.is_file() and (size := source.stat().st_size) <= min(MAX_COPIED_BYTES, self._bytes_left):
            shutil.copy2(source, target)  # With its date, by which make sees that it is older than its sources.
            self._bytes_left, self._files_left = self._bytes_left - size, self._files_left - 1
        else:
            target.symlink_to(source)

    def _to_descend_into(self, name: str, waiting: int) -> list[str] | None:
        """`None` for a file, and for a folder that is to be linked whole."""
        folder, room = self._source / name, max(self._files_left - waiting, 0)
        if folder.is_symlink() or not folder.is_dir() or is_shared(folder):
            return None
        with os.scandir(folder) as listing:
            children = [each.name for each in islice(listing, room + 1)]
        return sorted(children) if len(children) <= room else None


def is_shared(folder: Path) -> bool:
    """Both sides use this very folder of the working tree: an environment, or our own cache."""
    return folder.name in _OF_INSTALLERS or places.is_environment(folder) or user_cache.is_at(folder)


def _make_own(folder: Path) -> None:
    """A link to a folder becomes a folder of links, so that nothing is written through it."""
    lent = folder.resolve() if folder.is_symlink() else None
    if lent:
        folder.unlink()
    folder.mkdir(exist_ok=True)
    for child in lent.iterdir() if lent and lent.is_dir() else ():
        (folder / child.name).symlink_to(child)
