"""The project's code as a baseline recorded it.

A stored commit is not enough: people record in a dirty tree, and squash or rebase. So commits are only candidates,
which are checked against the digests of the files that the test loaded.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pytest_llmperf.environments import checkouts, git
from pytest_llmperf.environments.checkouts import Checkout
from pytest_llmperf.environments.workspace import Workspace
from pytest_llmperf.machine.source import digest
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Source
from pytest_llmperf.records.units import some

_NO_REPOSITORY = "no git repository holds the code of the baseline. Keep the project in git."
_SHALLOW = (
    "this clone is shallow, and lacks the commit of the baseline. "
    "Run `git fetch --unshallow`, or give actions/checkout `fetch-depth: 0`."
)


@dataclass(frozen=True)
class OldCode:
    checkout: Checkout | None
    """`None` is the working tree, outside git."""
    strays: Mapping[str, str | None] = field(default_factory=dict)
    """The recorded files that are otherwise here, each with its digest here."""


def commit_of_baseline(root: Path, file: Path, recorded: Source | None) -> str | None:
    """The one that last changed its file. Other hosts need not have that file, so they are told."""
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
            return OldCode(self._export(last, ()))
        named = (last, recorded.commit, last and f"{last}^", "HEAD")
        found = []
        for commit in dict.fromkeys(filter(None, (checkouts.commit_of(tree, each) for each in named if each))):
            found.append(self._mended(commit, recorded.files))
            if not found[-1].strays:
                return found[-1]
        if not found:
            return self._outside_git(recorded, now, _NO_REPOSITORY)
        best = min(found, key=lambda code: len(code.strays))
        if checkouts.is_shallow(tree) and checkouts.tracked(tree, [self.root / each for each in best.strays]):
            raise InputError(_SHALLOW)
        return best

    def _outside_git(self, recorded: Source | None, now: Source, why: str) -> OldCode:
        strays = _strays(self.root, recorded.files) if recorded else {}
        if not recorded or (loaded := sorted(strays.keys() & now.files)):
            what = f"{some(loaded)} changed, and " if recorded else ""
            raise InputError(f"{what}{why}")
        return OldCode(None, strays)

    def _mended(self, commit: str, files: Mapping[str, str]) -> OldCode:
        """With the working tree's copy of each file that was recorded as it is there."""
        checkout = self._export(commit, ())
        wrong = _strays(checkout.place_of(self.root), files)
        if lent := tuple(name for name in wrong if digest(self.root / name) == files[name]):
            checkout = self._export(commit, lent)
        return OldCode(checkout, _strays(checkout.place_of(self.root), {name: files[name] for name in wrong}))

    def _export(self, commit: str, lent: tuple[str, ...]) -> Checkout:
        if (commit, lent) not in self._exported:
            checkout = checkouts.export(commit, self.workspace, self.root, progress=self.progress, with_new_tests=False)
            for name in lent:
                with suppress(OSError):
                    checkout.lend(self.root / name)
            self._exported[commit, lent] = checkout
        return self._exported[commit, lent]


def _strays(root: Path, files: Mapping[str, str]) -> dict[str, str | None]:
    return {name: found for name, recorded in files.items() if (found := digest(root / name)) != recorded}
