"""The pins in which a commit differs from others. Without them, a bump would be compared with itself."""

import filecmp
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from pytest_llmperf.environments import checkouts, declared
from pytest_llmperf.environments.builder import exact, name_of
from pytest_llmperf.environments.catalogue import Catalogue
from pytest_llmperf.environments.checkouts import Checkout
from pytest_llmperf.environments.indexes import Indexes
from pytest_llmperf.environments.requirement_files import Listed
from pytest_llmperf.machine.text_files import BadFileError
from pytest_llmperf.records.errors import InputError

_BEYOND_UV = ("environment*.yml", "environment*.yaml", "conda-lock.yml", "pixi.lock", ".python-version")
_ByName = dict[str, list[Requirement]]
_Lists = dict[tuple[Path, str], _ByName]


@dataclass(frozen=True)
class _Change:
    """What one list says of one package, in our commit and in another."""

    file: Path
    name: str
    ours: list[Requirement]
    theirs: list[Requirement]
    is_needed: bool
    """It is not installed, and only our commit lists it."""


class CommitPins:
    """A project has lists for its docs and for other machines too, so what is installed decides which of them count."""

    def __init__(self, checkout: Checkout, others: Sequence[Checkout], catalogue: Catalogue) -> None:
        self._checkout, self._others, self._catalogue = checkout, others, catalogue
        self._changes: list[_Change] = []
        self.added: set[str] = set()
        """The installed packages that only the others list."""
        sides = [checkout, *others]
        self._usual = {
            path.relative_to(side.folder)
            for side in sides
            for folder in _folders(side)
            for path in declared.usual_files(folder)
        }
        edited = (path.relative_to(side.root) for side in sides if side.commit for path in checkouts.edited_since(side))
        self._files = sorted(self._usual.union(filter(declared.may_declare, edited)))
        for other in others:
            self._compare(self._read(checkout, other), self._read(other, checkout))

    def to_apply(self, indexes: Indexes) -> tuple[Listed, list[Path]]:
        """The pins to apply, and the files that they are from. The indexes of those files are added to `indexes`."""
        ranks = [(change, self._rank(change)) for change in self._changes if not self._is_as_installed(change)]
        best = {change.name: rank for change, rank in sorted(ranks, key=lambda each: each[1])}
        chosen = [change for change, rank in ranks if rank == best[change.name]]
        listed, needed = Listed(), {change.name for change in self._changes if change.is_needed}
        for change in chosen:
            (listed.requirements if change.name in needed else listed.constraints).extend(change.ours)
        files = sorted({change.file for change in chosen})
        for file in files:
            declared.lists_in(self._checkout.folder / file, indexes)
        return listed, files

    def require_installed(self, given: Collection[str]) -> None:
        """Raises if the installed packages still match the old pins, so that both sides would run the same.

        Packages that a SPEC has `given` are exempt.
        """
        for change in self._changes:
            is_behind = change.theirs and self._is_met(change.ours) and not self._is_met(change.theirs)
            if is_behind and change.name not in given and not self._catalogue.is_own(change.name):
                raise InputError(
                    f"{change.file} has moved on from {change.name} {self._catalogue.installed[change.name]}, which is "
                    "still installed, so both sides would run that version. Install what the file lists now."
                )

    def require_applicable(self, given: Collection[str]) -> None:
        """Raises if the commit's pins cannot be applied to the running interpreter."""
        known = {*given, *(change.name for change in self._changes if any(map(_is_fixed, change.ours)))}
        for change in self._changes:
            if change.name not in known and any(each.url for each in change.theirs) and self._is_met(change.ours):
                raise InputError(
                    f"{change.file} now takes {change.name} from a URL, and the old commit pinned no release. "
                    f"Together with the commit, give {change.name}==VERSION as a SPEC."
                )
        for path in (each for folder in _folders(self._checkout) for name in _BEYOND_UV for each in folder.glob(name)):
            file = path.relative_to(self._checkout.folder)
            for theirs in (other.folder / file for other in self._others):
                if theirs.is_file() and _versions(theirs) != _versions(path):
                    raise InputError(
                        f"{file} differs between the commits, and its pins cannot be applied. "
                        f"Add a SPEC that names a Python set up from the commit's {file.name}."
                    )

    def _read(self, side: Checkout, other: Checkout) -> _Lists:
        found: _Lists = {}
        for file in (each for each in self._files if (side.folder / each).is_file()):
            try:
                lists = declared.lists_in(side.folder / file, Indexes())
            except BadFileError:
                twin = other.folder / file
                if file in self._usual and not (twin.is_file() and filecmp.cmp(side.folder / file, twin, False)):
                    raise
                continue
            for key, listed in lists.items():
                found[file, key] = self._by_name(listed.requirements)
                found[file, f"{key} constraints"] = self._by_name(listed.constraints)
        return found

    def _by_name(self, requirements: Iterable[Requirement]) -> _ByName:
        found = defaultdict(list)
        for each in filter(self._catalogue.interpreter.needs, requirements):
            found[name_of(each)].append(each)
        return dict(found)

    def _compare(self, ours: _Lists, theirs: _Lists) -> None:
        installed = self._catalogue.installed.keys()
        our_names, their_names = (self._names(lists, lambda _: True) for lists in (ours, theirs))
        fixed = self._names(ours, _is_fixed)
        for (file, key), own in ours.items():
            other, is_usual = theirs.get((file, key), {}), file in self._usual
            kept = own.keys() & other.keys() if (file, key) in theirs else own.keys()
            brings = is_usual and not key.endswith(" constraints") and bool(not kept or kept & installed)
            self.added |= (other.keys() & installed) - our_names if is_usual else set()
            for name, listed in own.items():
                now = other.get(name, [])
                gone, come = [each for each in listed if each not in now], [each for each in now if each not in listed]
                # Elsewhere, a list counts only where it is seen to describe this environment.
                if gone and (is_usual or self._is_met(now)):
                    below = [] if name in fixed else self._left_behind(name, gone, come)
                    is_needed = brings and name not in installed and name not in their_names
                    self._changes.append(_Change(file, name, gone + below, come, is_needed))

    def _names(self, lists: _Lists, counts: Callable[[Requirement], bool]) -> set[str]:
        usual = (each for (file, _), each in lists.items() if file in self._usual)
        return {name for each in usual for name, listed in each.items() if any(map(counts, listed))}

    def _left_behind(self, name: str, ours: list[Requirement], theirs: list[Requirement]) -> list[Requirement]:
        """From `x>=1` to `x>=2`, with a 2.x installed, is a bump. Our range alone would accept that release."""
        low, high = _floor(ours), _floor(theirs)
        is_bump = low and high and low < high and self._catalogue.has(Requirement(f"{name}=={high.base_version}.*"))
        return [Requirement(f"{name}<{high}")] if is_bump else []

    def _is_as_installed(self, change: _Change) -> bool:
        brings_more = self._catalogue.is_fork(change.name) or any(each.extras for each in change.ours)
        return self._is_met(change.ours) and not brings_more

    def _rank(self, change: _Change) -> tuple[bool, ...]:
        """Where several lists name one package, the highest rank wins."""
        return not self._is_met(change.ours), any(map(_is_fixed, change.ours)), self._is_met(change.theirs)

    def _is_met(self, requirements: list[Requirement]) -> bool:
        """Several versions are a choice, and ranges add up."""
        fixed, has = list(filter(_is_fixed, requirements)), self._catalogue.has
        return any(map(has, fixed)) if fixed else bool(requirements) and all(map(has, requirements))


def _is_fixed(requirement: Requirement) -> bool:
    return bool(requirement.url or exact(requirement))


def _floor(requirements: list[Requirement]) -> Version | None:
    clauses = (clause for each in requirements for clause in each.specifier if clause.operator in (">=", "~="))
    return max((Version(clause.version) for clause in clauses), default=None)


def _folders(checkout: Checkout) -> Iterator[Path]:
    here = checkout.place_of(Path.cwd())
    return (each for each in (here, *here.parents) if each.is_relative_to(checkout.folder))


def _versions(file: Path) -> set[bytes]:
    lines = (line.partition(b"#")[0].strip() for line in file.read_bytes().splitlines())
    return {line for line in lines if re.search(rb"\d", line)}
