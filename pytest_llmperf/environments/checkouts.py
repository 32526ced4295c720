"""Another commit of the user's project, written out beside the checkout. The repository is only read."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_llmperf.environments import programs
from pytest_llmperf.environments.distributions import Interpreter
from pytest_llmperf.environments.workspace import Workspace
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.scrubbing import scrub

_TESTS = re.compile(r"(^|/)(test_[^/]*|[^/]*_test|conftest)\.py$")
_LOCK_FILES = ("uv.lock", "poetry.lock", "pdm.lock", "pylock.toml", "Pipfile.lock", "requirements.txt")


@dataclass(frozen=True)
class Checkout:
    """`folder` stands in for `root`, the top of the user's working tree. They may be the same."""

    root: Path
    folder: Path
    commit: str = ""

    def place_of(self, path: Path) -> Path:
        path = path.resolve()
        return self.folder / path.relative_to(self.root) if path.is_relative_to(self.root) else path

    def lend(self, file: Path) -> None:
        """Puts a file of the working tree in the place of the commit's."""
        file = Path(os.path.normpath(file))
        place = self.place_of(file.parent) / file.name
        if place.parent.resolve().is_relative_to(self.folder):  # Else it lies in a folder that is lent already.
            place.parent.mkdir(parents=True, exist_ok=True)
            place.unlink(missing_ok=True)
            place.symlink_to(file)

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


def working_tree(start: Path | None = None) -> Checkout:
    top = _git("rev-parse", "--show-toplevel", advice="Run it inside your repository.", directory=start)
    return Checkout(Path(top.strip()).resolve(), Path(top.strip()).resolve())


def commit_of(tree: Checkout, ref: str) -> str | None:
    return _ask(tree.root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")


def last_change(tree: Checkout, file: Path) -> str | None:
    """The commit that made the file what it is now."""
    is_clean = not _ask(tree.root, "status", "--porcelain", "--", str(file))
    return _ask(tree.root, "rev-list", "-1", "HEAD", "--", str(file)) if is_clean else None


def last_committed(start: Path, files: Sequence[Path]) -> Path:
    """One that is not committed yet comes after all that are."""
    commits = {file: last_change(Checkout(start, start), file) for file in files}
    order = (_ask(start, "rev-list", "--topo-order", "HEAD", "--", *map(str, files)) or "").split()
    return min(
        files,
        key=lambda file: (order.index(str(commits[file])) if commits[file] in order else -1, -file.stat().st_mtime),
    )


def tracked(tree: Checkout, files: Sequence[Path]) -> bool:
    """Whether git knows any of them."""
    return bool(files and _ask(tree.root, "ls-files", "--", *map(os.path.normpath, files)))


def edited_since(checkout: Checkout) -> list[Path]:
    """The tracked files that are otherwise in the working tree than in its commit."""
    arguments = "--no-optional-locks", "diff", "-z", "--name-only", "--no-renames", "--no-relative", checkout.commit
    return [checkout.root / name for name in _git(*arguments, "--", directory=checkout.root).split("\0") if name]


def ignored(tree: Checkout, file: Path) -> bool:
    return not programs.run(["git", "check-ignore", "--quiet", "--", file], directory=tree.root).exit_code


def sources(tree: Checkout) -> list[Path]:
    """The files that git tracks, and the Python files that it has not been told of yet."""
    known = _git("ls-files", "-z", "--recurse-submodules", directory=tree.root).split("\0")
    new = _git("ls-files", "-z", "--others", "--exclude-standard", "*.py", directory=tree.root).split("\0")
    return [tree.root / each for each in (*known, *new) if each and "site-packages/" not in each]


def is_shallow(tree: Checkout) -> bool:
    return _ask(tree.root, "rev-parse", "--is-shallow-repository") == "true"


def is_cut_off(tree: Checkout, commit: str) -> bool:
    """Where a shallow clone ends, a commit seems to have made every file."""
    return is_shallow(tree) and not commit_of(tree, f"{commit}^")


def export(ref: str, workspace: Workspace, start: Path | None = None, *, with_new_tests: bool = True) -> Checkout:
    tree = working_tree(start)
    root, commit = tree.root, commit_of(tree, ref)
    if commit is None:
        raise InputError(f"Check that {ref!r} is a commit here; a shallow clone may lack it.")
    scratch = workspace.new_folder("commit")
    folder = scratch / root.name
    # Through an index of our own: `git worktree` writes to the repository, and `git archive` can leave tests out.
    for arguments in (("read-tree", commit), ("checkout-index", "--all", f"--prefix={folder}/")):
        _git("-c", "core.splitIndex=false", *arguments, directory=root, index=scratch / "index")
    for path in _borrowed(root, with_new_tests):
        with suppress(OSError):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            _link_missing(root / path, folder / path)
    (folder / ".git").mkdir(parents=True, exist_ok=True)  # Marks the top of the project.
    checkout = Checkout(root, folder, commit)
    checkout.place_of(Path.cwd()).mkdir(parents=True, exist_ok=True)
    return checkout


def first_good_commit() -> str | None:
    """Of the `git bisect` in progress. It is the same at every step, so that small slowdowns cannot add up unseen."""
    log = programs.run(["git", "bisect", "log"]).stdout
    terms = programs.run(["git", "bisect", "terms", "--term-good"]).stdout.strip() or "good"
    found = re.search(rf"^# {re.escape(terms)}: \[([0-9a-f]+)\]", log, re.MULTILINE)
    return found[1] if found else None


def _borrowed(root: Path, with_new_tests: bool) -> Iterator[str]:
    """What no commit holds, such as models and built extensions; submodules; and tests, where the commit lacks them."""
    untracked = _git("ls-files", "-z", "--others", "--directory", directory=root).split("\0")
    yield from (path for path in untracked if path and "__pycache__" not in path)
    for entry in _git("ls-files", "-z", "--stage", directory=root).split("\0"):
        mode, path = entry[:6], entry.partition("\t")[2]
        if mode == "160000" or (with_new_tests and _TESTS.search(path)):
            yield path


def _link_missing(source: Path, target: Path) -> None:
    if target.is_dir() and not any(target.iterdir()):
        target.rmdir()
    if not target.exists():
        target.symlink_to(source)


def _ask(directory: Path, *arguments: str) -> str | None:
    with suppress(InputError):
        return _git("--no-optional-locks", "--literal-pathspecs", *arguments, directory=directory).strip() or None
    return None


def _git(*arguments: str, advice: str = "", directory: Path | None = None, index: Path | None = None) -> str:
    environment = {**os.environ, **({"GIT_INDEX_FILE": str(index)} if index else {})}
    ended = programs.run(["git", *arguments], environment=environment, directory=directory)
    if ended.exit_code:
        raise InputError(
            f"git says: {scrub(ended.stderr).strip().removeprefix('fatal: ').rstrip('.')}. {advice}".strip()
        )
    return ended.stdout
