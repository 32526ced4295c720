"""Where a project lies in its repository, and what git would hand to a runner."""

from collections.abc import Iterator
from dataclasses import dataclass
from glob import glob
from pathlib import Path

from pytest_llmperf.environments import checkouts, git
from pytest_llmperf.environments.checkouts import Checkout
from pytest_llmperf.scaffold import pytest_config
from pytest_llmperf.scaffold.pytest_config import PytestConfig

_MARKS = ("pyproject.toml", "setup.py", "requirements.txt")


@dataclass(frozen=True)
class Project:
    tree: Checkout | None
    """`None` before `git init`."""
    top: Path
    """Of the repository. Nothing above it is read or changed."""
    folder: Path
    """Where its dependencies are listed."""
    config: PytestConfig

    @classmethod
    def at(cls, start: Path) -> "Project":
        tree = None
        if git.is_within_a_tree(start):
            tree = checkouts.working_tree(start)
        top = tree.root if tree else start
        folders = [folder for folder in (start, *start.parents) if folder.is_relative_to(top)]
        config = next(filter(None, map(pytest_config.found_in, folders)), None)
        marked = (folder for folder in folders if any((folder / name).is_file() for name in _MARKS))
        folder = next(marked, config.path.parent if config else start)
        return cls(tree, top, folder, config or pytest_config.new_in(folder))

    @property
    def rootdir(self) -> Path:
        """pytest's. In a monorepo it can lie above `folder`."""
        return self.config.path.parent

    @property
    def tests(self) -> Path:
        """The folder for a new test."""
        existing = (self._own / name for name in ("tests", "test") if (self._own / name).is_dir())
        usual, named = next(existing, self._own / "tests"), list(self._test_paths())
        if not named or any(map(usual.is_relative_to, named)):
            return usual
        return min(named, key=lambda path: "test" not in path.relative_to(self._own).as_posix())

    @property
    def paths_to_collect(self) -> list[Path]:
        """Empty where pytest, run in its rootdir, finds the new test and no other project's."""
        is_found = any(self._test_paths()) or not self.config.words("testpaths")
        return [] if is_found and self._own == self.rootdir else [self.tests]

    def tracks(self, path: Path) -> bool:
        return bool(self.tree and path.is_relative_to(self.top) and checkouts.tracked(self.tree, [path]))

    def ignores(self, path: Path) -> bool:
        return bool(self.tree and checkouts.ignored(self.tree, path))

    @property
    def _own(self) -> Path:
        return self.folder if self.folder.is_relative_to(self.rootdir) else self.rootdir

    def _test_paths(self) -> Iterator[Path]:
        for pattern in self.config.words("testpaths"):
            names = sorted(glob(pattern, root_dir=self.rootdir, recursive=True))  # noqa: PTH207 - as pytest does
            for path in ((self.rootdir / name).resolve() for name in names or [pattern] * ("*" not in pattern)):
                if path.is_relative_to(self._own) and not path.is_file():
                    yield path
