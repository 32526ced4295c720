"""Another commit of the user's project, written out beside the checkout. The repository is only read."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pytest_llmperf.environments import borrowing, commit_files, git, programs
from pytest_llmperf.environments.borrowing import Borrower
from pytest_llmperf.environments.distributions import Interpreter
from pytest_llmperf.environments.workspace import Workspace
from pytest_llmperf.machine.inputs import places
from pytest_llmperf.records.errors import InputError

_PROSE = (".md", ".rst")
_TESTS = re.compile(r"(^|/)(test_[^/]*|[^/]*_test|conftest)\.py$")


@dataclass(frozen=True)
class Checkout:
    """`folder` stands in for `root`, the top of the user's working tree. They may be the same."""

    root: Path
    folder: Path
    commit: str = ""
    lacking: tuple[str, ...] = ()
    """The files in Git LFS that differ from the working tree's, and of which `folder` has only the pointers."""
    edited: tuple[str, ...] = ()
    """The tracked files that differ in the working tree. These names, and those below, start at `root`."""
    borrowed: tuple[str, ...] = ()
    """The files and folders that it has from the working tree, unchecked."""
    generated: tuple[str, ...] = ()
    """Of those, the modules that git ignores."""
    built: tuple[str, ...] = ()
    """The files that `llmperf_build` has made."""

    def place_of(self, path: Path) -> Path:
        path = path.resolve()
        return self.folder / path.relative_to(self.root) if path.is_relative_to(self.root) else path

    def moved(self, text: str) -> str:
        """With each absolute path into the working tree leading here. Environments stay where they are."""

        def move(found: re.Match[str]) -> str:
            path = Path(found[0])
            top = next((each for each in (path, *path.parents) if os.path.realpath(each) == str(self.root)), None)
            if top is None or any(borrowing.is_shared(each) for each in (path, *path.parents) if top in each.parents):
                return found[0]
            return str(self.folder) + found[0].removeprefix(str(top))

        return re.sub(rf"(?<![\w.~-])(?:{re.escape(str(self.root))}|/(?!/))[^\s:,;'\"]*", move, text)

    def from_rootdir(self, rootdir: Path, names: Iterable[str]) -> set[str]:
        """As a measurement's record names those files."""
        return {places.relative(self.root / name, rootdir.resolve()) for name in names}

    def edited_work(self, baselines: Path) -> list[Path]:
        """The edited files, without documents and baselines, which nothing runs."""
        paths, baselines = (self.root / name for name in self.edited), baselines.resolve()
        return [each for each in paths if each.suffix not in _PROSE and not each.is_relative_to(baselines)]

    def import_paths(self, interpreter: Interpreter) -> list[str]:
        """What makes imports find this commit's code, however the project was installed."""
        paths = [path for path in interpreter.other_paths if path.resolve().is_relative_to(self.root)]
        for distribution in interpreter.distributions.values():
            paths += [each for each in distribution.source_roots if each.is_relative_to(self.root)]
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
    """The tracked files that differ between the working tree and the checkout's commit, also within submodules."""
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


def sources(tree: Checkout, of_new: str = "*.py") -> list[Path]:
    """The files that git tracks, and such files as it has not been told of yet."""
    known = git.names(git.run("ls-files", "-z", "--recurse-submodules", directory=tree.root))
    return [tree.root / each for each in (*known, *_new_files(tree.root, of_new)) if "site-packages/" not in each]


def own_files(checkout: Checkout) -> Iterable[Path]:
    """The files that a commit holds or could hold, so not the borrowed ones."""
    if checkout.folder == checkout.root:
        return sources(checkout, "*")
    borrowed = {checkout.folder / name for name in checkout.borrowed}
    paths = (Path(folder, name) for folder, _, names in os.walk(checkout.folder) for name in names)
    return (path for path in paths if path not in borrowed)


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
    lent: Sequence[Path] = (),
    with_new_tests: bool = True,
) -> Checkout:
    """`used` are the files that the tests are known to read, by their place in the working tree.

    The `lent` files come from there, in the place of the commit's.
    """
    tree = working_tree(start)
    root, commit = tree.root, commit_of(tree, ref)
    if commit is None:
        raise InputError(f"Check that {ref!r} is a commit here; a shallow clone may lack it.")
    scratch = workspace.new_folder("commit")
    folder = scratch / root.name
    lacking = commit_files.write(root, commit, folder, scratch, progress, used)
    borrower, in_place = Borrower(root, folder), [os.path.relpath(each, root) for each in lent]
    for name in in_place:
        borrower.put(name)
    known = git.names(git.run("ls-files", "-z", directory=root))
    tests = filter(_TESTS.search, known) if with_new_tests else ()
    # A module that git has not been told of is today's work, unless it may be a part of a new test.
    new = _new_files(root, "*.py")
    of_tests = {Path(name).parent for name in new if with_new_tests and _TESTS.search(name)}
    withheld = {name for name in new if not of_tests.intersection(Path(name).parents)}
    borrowed = borrower.add([*tests, *untracked(root)], withheld)
    generated = tuple(sorted({name for name in borrowed if name.endswith(".py")} - {*known, *new}))
    checkout = _entered(Checkout(root, folder, commit, lacking, borrowed=borrowed, generated=generated))
    edited = {each.relative_to(root).as_posix() for each in edited_since(checkout)} | withheld
    return replace(checkout, edited=tuple(sorted(edited - {*in_place, *borrowed})))


def copy_of(rootdir: Path, workspace: Workspace) -> Checkout:
    """Of the working tree as it is. Outside git, that is pytest's rootdir."""
    root = rootdir.resolve()
    try:
        root = working_tree(root).root
        names = [*git.names(git.run("ls-files", "-z", "--recurse-submodules", directory=root)), *untracked(root)]
    except InputError:
        names = [each.name for each in root.iterdir()]
    (folder := workspace.new_folder("copy") / root.name).mkdir()
    present = (name for name in names if os.path.lexists(root / name))
    return _entered(Checkout(root, folder, borrowed=Borrower(root, folder).add(present)))


def first_marked(kind: Literal["good", "bad"]) -> str | None:
    """In the `git bisect` in progress. It is the same at every step, so that small slowdowns cannot add up unseen."""
    log = programs.run(["git", "bisect", "log"]).stdout
    terms = programs.run(["git", "bisect", "terms", f"--term-{kind}"]).stdout.strip() or kind
    found = re.search(rf"^# {re.escape(terms)}: \[([0-9a-f]+)\]", log, re.MULTILINE)
    return found[1] if found else None


def _new_files(root: Path, pattern: str) -> list[str]:
    return git.names(git.run("ls-files", "-z", "--others", "--exclude-standard", pattern, directory=root))


def _entered(checkout: Checkout) -> Checkout:
    git.stand_in(checkout.folder, checkout.root, checkout.commit or commit_of(checkout, "HEAD"))
    checkout.place_of(Path.cwd()).mkdir(parents=True, exist_ok=True)
    return checkout
