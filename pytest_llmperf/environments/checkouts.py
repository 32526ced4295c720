"""Another commit of the user's project, written out beside the checkout. The repository is only read."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pytest_llmperf.environments import commit_files, git, programs
from pytest_llmperf.environments.distributions import Interpreter
from pytest_llmperf.environments.workspace import Workspace
from pytest_llmperf.records.errors import InputError

_TESTS = re.compile(r"(^|/)(test_[^/]*|[^/]*_test|conftest)\.py$")


@dataclass(frozen=True)
class Checkout:
    """`folder` stands in for `root`, the top of the user's working tree. They may be the same."""

    root: Path
    folder: Path
    commit: str = ""
    lacking: tuple[str, ...] = ()
    """The files in Git LFS that differ from the working tree's, and of which `folder` has only the pointers."""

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


def working_tree(start: Path | None = None) -> Checkout:
    advice = "" if git.is_within_a_tree(start or Path.cwd()) else "Run it inside your repository."
    top = git.run("rev-parse", "--show-toplevel", advice=advice, directory=start)
    return Checkout(Path(top.strip()).resolve(), Path(top.strip()).resolve())


def commit_of(tree: Checkout, ref: str) -> str | None:
    return git.ask(tree.root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")


def last_change(tree: Checkout, file: Path) -> str | None:
    """The commit that made the file what it is now."""
    is_clean = not git.ask(tree.root, "status", "--porcelain", "--", str(file))
    return git.ask(tree.root, "rev-list", "-1", "HEAD", "--", str(file)) if is_clean else None


def last_committed(start: Path, files: Sequence[Path]) -> Path:
    """One that is not committed yet comes after all that are."""
    commits = {file: last_change(Checkout(start, start), file) for file in files}
    order = (git.ask(start, "rev-list", "--topo-order", "HEAD", "--", *map(str, files)) or "").split()
    return min(
        files,
        key=lambda file: (order.index(str(commits[file])) if commits[file] in order else -1, -file.stat().st_mtime),
    )


def tracked(tree: Checkout, files: Sequence[Path]) -> bool:
    """Whether git knows any of them."""
    return bool(files and git.ask(tree.root, "ls-files", "--", *map(os.path.normpath, files)))


def edited_since(checkout: Checkout) -> list[Path]:
    """The tracked files that are otherwise in the working tree than in its commit, also within submodules."""
    root, commit = checkout.root, checkout.commit
    flags = "-z", "--name-only", "--no-renames", "--no-relative", "--ignore-submodules=dirty"
    edited = git.names(git.run("--no-optional-locks", *git.WITHOUT_LFS, "diff", *flags, commit, "--", directory=root))
    recorded = git.submodules(git.run("ls-tree", "-rz", commit, directory=root))
    inner = {
        path: Checkout(root / path, checkout.folder / path, each)
        for path, each in recorded.items()
        if git.is_top(root / path) and commit_of(Checkout(root / path, root / path), each)
    }
    within = [file for each in inner.values() for file in edited_since(each)]
    return [root / name for name in edited if name not in inner] + within


def untracked(root: Path) -> list[str]:
    """With what is ignored, also within submodules. A folder that holds nothing else is one entry, and ends in "/"."""
    found = git.names(git.run("ls-files", "-z", "--others", "--directory", directory=root))
    for path in git.submodules(git.run("ls-files", "-z", "--stage", directory=root)):
        if git.is_top(root / path):
            found += [f"{path}/{name}" for name in untracked(root / path)]
    return found


def ignored(tree: Checkout, file: Path) -> bool:
    return not programs.run(["git", "check-ignore", "--quiet", "--", file], directory=tree.root).exit_code


def sources(tree: Checkout) -> list[Path]:
    """The files that git tracks, and the Python files that it has not been told of yet."""
    known = git.run("ls-files", "-z", "--recurse-submodules", directory=tree.root).split("\0")
    new = git.run("ls-files", "-z", "--others", "--exclude-standard", "*.py", directory=tree.root).split("\0")
    return [tree.root / each for each in (*known, *new) if each and "site-packages/" not in each]


def is_shallow(tree: Checkout) -> bool:
    return git.ask(tree.root, "rev-parse", "--is-shallow-repository") == "true"


def is_cut_off(tree: Checkout, commit: str) -> bool:
    """Where a shallow clone ends, a commit seems to have made every file."""
    return is_shallow(tree) and not commit_of(tree, f"{commit}^")


def export(
    ref: str,
    workspace: Workspace,
    start: Path | None = None,
    *,
    progress: Callable[[str], None],
    used: Collection[Path] | None = None,
    with_new_tests: bool = True,
) -> Checkout:
    """`used` are the files that the tests are known to read, by their place in the working tree."""
    tree = working_tree(start)
    root, commit = tree.root, commit_of(tree, ref)
    if commit is None:
        raise InputError(f"Check that {ref!r} is a commit here; a shallow clone may lack it.")
    scratch = workspace.new_folder("commit")
    folder = scratch / root.name
    lacking = commit_files.write(root, commit, folder, scratch, progress, used)
    for path in _borrowed(root, with_new_tests):
        with suppress(OSError):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            _link_missing(root / path, folder / path)
    (folder / ".git").mkdir(parents=True, exist_ok=True)  # Marks the top of the project.
    checkout = Checkout(root, folder, commit, lacking)
    checkout.place_of(Path.cwd()).mkdir(parents=True, exist_ok=True)
    return checkout


def first_marked(kind: Literal["good", "bad"]) -> str | None:
    """In the `git bisect` in progress. It is the same at every step, so that small slowdowns cannot add up unseen."""
    log = programs.run(["git", "bisect", "log"]).stdout
    terms = programs.run(["git", "bisect", "terms", f"--term-{kind}"]).stdout.strip() or kind
    found = re.search(rf"^# {re.escape(terms)}: \[([0-9a-f]+)\]", log, re.MULTILINE)
    return found[1] if found else None


def _borrowed(root: Path, with_new_tests: bool) -> Iterator[str]:
    """What no commit holds, such as models and built extensions; and tests, where the commit lacks them."""
    yield from (path for path in untracked(root) if "__pycache__" not in path)
    if with_new_tests:
        yield from filter(_TESTS.search, git.names(git.run("ls-files", "-z", directory=root)))


def _link_missing(source: Path, target: Path) -> None:
    if target.is_dir() and not any(target.iterdir()):
        target.rmdir()
    if not target.exists():
        target.symlink_to(source)
