"""Another commit of the user's project, written out beside the checkout. The repository is only read."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_llmperf.environments import programs
from pytest_llmperf.environments.distributions import Interpreter
from pytest_llmperf.environments.workspace import Workspace
from pytest_llmperf.records.errors import InputError

_TESTS = re.compile(r"(^|/)(test_[^/]*|[^/]*_test|conftest)\.py$")
_LOCK_FILES = ("uv.lock", "poetry.lock", "pdm.lock", "pylock.toml", "Pipfile.lock", "requirements.txt")


@dataclass(frozen=True)
class Checkout:
    """`folder` stands in for `root`, the top of the user's working tree. They may be the same."""

    root: Path
    folder: Path

    def place_of(self, path: Path) -> Path:
        path = path.resolve()
        return self.folder / path.relative_to(self.root) if path.is_relative_to(self.root) else path

    def import_paths(self, interpreter: Interpreter) -> list[str]:
        """What makes imports find this commit's code, however the project was installed."""
        paths = [path for path in interpreter.other_paths if path.resolve().is_relative_to(self.root)]
        for distribution in interpreter.distributions.values():
            if (source := distribution.source_folder) and source.is_relative_to(self.root):
                paths += [source / "src", source]
        return [str(place) for place in dict.fromkeys(map(self.place_of, paths)) if place.is_dir()]

    def lock_file(self) -> Path | None:
        places = (self.place_of(Path.cwd()), self.folder)
        return next((path for place in places for name in _LOCK_FILES if (path := place / name).is_file()), None)


def working_tree() -> Checkout:
    root = Path(_git("rev-parse", "--show-toplevel", advice="Run it inside your repository.").strip()).resolve()
    return Checkout(root, root)


def export(ref: str, workspace: Workspace) -> Checkout:
    root = working_tree().root
    advice = f"Check that {ref!r} is a commit here; a shallow clone may lack it."
    commit = _git("rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}", advice=advice).strip()
    scratch = workspace.new_folder("commit")
    folder = scratch / root.name
    # Through an index of our own: `git worktree` writes to the repository, and `git archive` can leave tests out.
    for arguments in (("read-tree", commit), ("checkout-index", "--all", f"--prefix={folder}/")):
        _git("-c", "core.splitIndex=false", *arguments, directory=root, index=scratch / "index")
    for path in _borrowed(root):
        with suppress(OSError):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            _link_missing(root / path, folder / path)
    checkout = Checkout(root, folder)
    checkout.place_of(Path.cwd()).mkdir(parents=True, exist_ok=True)
    return checkout


def first_good_commit() -> str | None:
    """Of the `git bisect` in progress. It is the same at every step, so that small slowdowns cannot add up unseen."""
    log = programs.run(["git", "bisect", "log"]).stdout
    terms = programs.run(["git", "bisect", "terms", "--term-good"]).stdout.strip() or "good"
    found = re.search(rf"^# {re.escape(terms)}: \[([0-9a-f]+)\]", log, re.MULTILINE)
    return found[1] if found else None


def _borrowed(root: Path) -> Iterator[str]:
    """What no commit holds, such as models and built extensions; submodules; and tests, where the commit lacks them."""
    untracked = _git("ls-files", "-z", "--others", "--directory", directory=root).split("\0")
    yield from (path for path in untracked if path and "__pycache__" not in path)
    for entry in _git("ls-files", "-z", "--stage", directory=root).split("\0"):
        mode, path = entry[:6], entry.partition("\t")[2]
        if mode == "160000" or _TESTS.search(path):
            yield path


def _link_missing(source: Path, target: Path) -> None:
    if target.is_dir() and not any(target.iterdir()):
        target.rmdir()
    if not target.exists():
        target.symlink_to(source)


def _git(*arguments: str, advice: str = "", directory: Path | None = None, index: Path | None = None) -> str:
    environment = {**os.environ, **({"GIT_INDEX_FILE": str(index)} if index else {})}
    ended = programs.run(["git", *arguments], environment=environment, directory=directory)
    if ended.exit_code:
        raise InputError(f"git says: {ended.stderr.strip().removeprefix('fatal: ').rstrip('.')}. {advice}".strip())
    return ended.stdout
