"""The project's code as a baseline recorded it.

A stored commit is not enough: people record in a dirty tree, and squash or rebase. So commits are only candidates,
which are checked against the digests of the files that the test loaded.
"""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pytest_llmperf.environments import builds, checkouts, git
from pytest_llmperf.environments.checkouts import Checkout
from pytest_llmperf.environments.workspace import Workspace
from pytest_llmperf.machine.source import digest
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Source
from pytest_llmperf.records.units import some

_SOURCES = "the source code of its programs"
_NO_REPOSITORY = "no git repository holds the code of the baseline. Keep the project in git."
_SHALLOW = (
    "this clone is shallow, and lacks the commit of the baseline. "
    "Run `git fetch --unshallow`, or give actions/checkout `fetch-depth: 0`."
)


@dataclass(frozen=True)
class OldCode:
    checkout: Checkout
    """Outside git, it is a copy of the working tree, and has no commit."""
    strays: Mapping[str, str | None] = field(default_factory=dict)
    """The files that differ here from what the baseline recorded, each with its digest here."""


def commit_of_baseline(root: Path, file: Path, recorded: Source | None) -> str | None:
    """The commit that last changed the baseline's file. It is looked up here, since other hosts may lack the file."""
    tree = Checkout(root, root)
    last = checkouts.last_change(tree, file)
    if last and not (recorded and recorded.files) and checkouts.is_cut_off(tree, last):
        raise InputError(_SHALLOW)
    return last


@dataclass
class RecordedCode:
    root: Path
    """pytest's rootdir, where the names of files start."""
    workspace: Workspace
    progress: Callable[[str], None]
    is_built: bool
    """Whether `llmperf_build` makes its programs."""
    _copy: Checkout | None = None
    _exported: dict[tuple[str, tuple[str, ...]], Checkout] = field(default_factory=dict)

    def find(self, last: str | None, recorded: Source | None, now: Source) -> OldCode:
        """The error says why there is none. A baseline with no digests is taken at its `last` commit."""
        try:
            tree = checkouts.working_tree(self.root)
        except InputError as error:
            return self._outside_git(recorded, now, str(error) if git.is_within_a_tree(self.root) else _NO_REPOSITORY)
        if not (recorded and recorded.files):
            if last is None:
                raise InputError("the baseline is not committed here, so its code is unknown. Commit it.")
            return OldCode(self._export(last, (), None))
        named = (last, recorded.commit, last and f"{last}^", "HEAD")
        found = []
        for commit in dict.fromkeys(filter(None, (checkouts.commit_of(tree, each) for each in named if each))):
            found.append(self._mended(commit, recorded))
            if not found[-1].strays:
                return found[-1]
        if not found:
            return self._outside_git(recorded, now, _NO_REPOSITORY)
        best = min(found, key=lambda code: len(code.strays))
        paths = [self.root / each for each in best.strays]
        if checkouts.is_shallow(tree) and (_SOURCES in best.strays or checkouts.tracked(tree, paths)):
            raise InputError(_SHALLOW)
        return best

    def _outside_git(self, recorded: Source | None, now: Source, why: str) -> OldCode:
        strays = _strays(self.root, recorded.files) if recorded else {}
        if not recorded or (loaded := sorted(strays.keys() & now.files)):
            what = f"{some(loaded)} changed, and " if recorded else ""
            raise InputError(f"{what}{why}")
        self._copy = self._copy or checkouts.copy_of(self.root, self.workspace)
        return OldCode(self._copy, strays)

    def _mended(self, commit: str, recorded: Source) -> OldCode:
        """With the working tree's copy of each file that was recorded as it is there."""
        files = {
            name: each for name, each in recorded.files.items() if not (self.is_built and name in recorded.programs)
        }
        checkout = self._export(commit, (), files)
        wrong = _strays(checkout.place_of(self.root), files)
        if lent := tuple(name for name in wrong if digest(self.root / name) == files[name]):
            checkout = self._export(commit, lent, files)
        strays = _strays(checkout.place_of(self.root), {name: files[name] for name in wrong})
        if self.is_built and recorded.built_from not in (None, builds.sources_digest_of(checkout)):
            strays[_SOURCES] = None
        return OldCode(checkout, strays)

    def _export(self, commit: str, lent: tuple[str, ...], used: Collection[str] | None) -> Checkout:
        """Baselines of one commit share its checkout, unless one needs a file of Git LFS that it lacks."""
        root, known = self.root.resolve(), self._exported.get((commit, lent))
        paths = None if used is None else [Path(os.path.normpath(root / name)) for name in used]
        if known is None or any(known.root / name in (paths or ()) for name in known.lacking):
            self._exported[commit, lent] = checkouts.export(
                commit,
                self.workspace,
                root,
                progress=self.progress,
                used=paths,
                lent=[root / name for name in lent],
                with_new_tests=False,
            )
        return self._exported[commit, lent]


def _strays(root: Path, files: Mapping[str, str]) -> dict[str, str | None]:
    return {name: found for name, recorded in files.items() if (found := digest(root / name)) != recorded}
