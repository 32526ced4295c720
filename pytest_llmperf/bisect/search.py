"""The search itself. It builds and measures nothing: a `SearchOracle` answers its questions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Protocol

from packaging.version import InvalidVersion, Version

from pytest_llmperf.environments.pins import Pins, with_pins
from pytest_llmperf.machine.packages import changes
from pytest_llmperf.records.measurement import Packages
from pytest_llmperf.records.verdicts import PackageChange


class SearchOracle(Protocol):
    def conflicts(self, packages: Packages) -> Iterable[tuple[str, str]]:
        """Each package with another whose version, or absence, it does not accept."""

    def accepts(self, packages: Packages, name: str, other: str, version: str | None) -> bool:
        """Whether a package's requirements allow that version of another, which need not be fetched to tell."""

    def releases(self, name: str, low: str, high: str) -> Sequence[str]:
        """Those between the two, ascending."""

    def resolve(self, base: Packages, pins: Pins, fallback: Packages) -> Packages | None:
        """A consistent set near `base` and then `fallback`, if one can be installed."""

    def is_slow(self, packages: Packages) -> bool | None:
        """`None` if they cannot run, or are too noisy to tell. The same packages get the same answer."""

    def foresee(self, coming: Iterator[Packages]) -> None:
        """These are likely to be asked about next, so their answers may be sought side by side."""


@dataclass(frozen=True)
class Boundary:
    """Two sets of packages, as alike as the search could make them. The first is fast and the second slow."""

    fast: Packages
    slow: Packages
    package: str
    """The one whose releases were searched."""
    between: tuple[str, ...] = ()
    """Its releases between the two. Any of them may be the first slow one."""
    skipped: tuple[str, ...] = ()
    """All of its releases that gave no answer."""
    also_slow: tuple[str, ...] = ()
    """Its releases before `fast` that are slow too: the slowdown came, went and came again."""
    untried: tuple[str, ...] = ()
    """Its releases after `slow` that are only taken to be slow."""
    wider: tuple["Boundary", ...] = field(default=(), compare=False)
    """The pairs through which the search closed in, the narrowest first."""

    @property
    def changes(self) -> list[PackageChange]:
        return sorted(changes(self.fast, self.slow), key=lambda change: change.package != self.package)


def find_boundaries(oracle: SearchOracle, good: Packages, bad: Packages, spare_steps: int) -> list[Boundary]:
    """One for each package that the slowdown needs. Each gets `spare_steps` to look for a slowdown that went away."""
    boundaries: list[Boundary] = []
    slow = _narrow(oracle, good, bad)
    guilty = _names(good, slow)
    for name in guilty:
        named = {change.package: change.new for boundary in boundaries for change in boundary.changes}
        if name in named or slow.get(name) == good.get(name):
            continue
        without = oracle.resolve(slow, {**named, name: good.get(name)}, good)
        if without is None and boundaries:
            continue  # It only comes along with one that has been named.
        verdict = None if without is None else oracle.is_slow(without)
        if without is not None and verdict:
            slow = without
        elif verdict is not None or not boundaries:
            fast = good if without is None or verdict is None else without
            boundaries.append(
                _untangled(oracle, _Releases(oracle, name, fast, slow, named).boundary(spare_steps), spare_steps)
            )
            slow = boundaries[-1].slow
    return boundaries or [Boundary(good, slow, _names(good, slow)[0])]


def _names(old: Packages, new: Packages) -> list[str]:
    """The likeliest suspect first."""
    return [change.package for change in changes(old, new)]


def _narrow(oracle: SearchOracle, good: Packages, bad: Packages) -> Packages:
    """`good` with the fewest of the changes that make it slow."""
    suspects = _names(good, bad)

    def applied(names: Iterable[str]) -> Packages:
        return _closed(oracle, good, bad, names)

    def probe(count: int) -> bool | None:
        return oracle.is_slow(applied([*needed, *suspects[:count]]))

    needed: list[str] = []
    while suspects and not (needed and oracle.is_slow(applied(needed))):
        # The shortest slow run of suspects ends in a guilty one. Most often that is the first, so it is tried alone.
        first = len(suspects) == 1 or probe(1)
        low, high = (0, 1) if first else close_in(probe, int(first is False), len(suspects))[-1]
        needed += suspects[low:high]
        suspects = suspects[:low]
    return _trimmed(oracle, good, applied(needed))


def _closed(oracle: SearchOracle, good: Packages, bad: Packages, names: Iterable[str]) -> Packages:
    """`good` with these changes, and with those that their requirements, or the requirements on them, force."""
    packages = with_pins(good, {name: bad.get(name) for name in names})
    while forced := {
        n: bad.get(n) for pair in oracle.conflicts(packages) for n in pair if packages.get(n) != bad.get(n)
    }:
        packages = with_pins(packages, forced)
    return packages


def _trimmed(oracle: SearchOracle, good: Packages, slow: Packages) -> Packages:
    """A package that was forced along may be the guilty one, and one that could not run alone may be innocent."""
    for name in _names(good, slow):
        fewer = _closed(oracle, slow, good, [name])
        if fewer != good and oracle.is_slow(fewer):
            return _trimmed(oracle, good, fewer)
    return slow


def close_in(probe: Callable[[int], bool | None], low: int, high: int) -> list[tuple[int, int]]:
    """The ever narrower pairs of a fast and a slow index. What lies within the last one gave no answer."""
    pairs = [(low, high)]
    skipped: set[int] = set()
    while untried := [index for index in range(low + 1, high) if index not in skipped]:
        middle = untried[len(untried) // 2]
        verdict = probe(middle)
        if verdict is None:
            skipped.add(middle)
        else:
            low, high = (low, middle) if verdict else (middle, high)
            pairs.append((low, high))
    return pairs


class _Releases:
    """One package's releases, from its version in a fast set to that in a slow one."""

    def __init__(self, oracle: SearchOracle, name: str, fast: Packages, slow: Packages, held: Pins) -> None:
        self._oracle = oracle
        self._name = name
        self._ends = fast, slow
        self._held = held
        self._versions = [fast.get(name), *_between(oracle, name, fast.get(name), slow.get(name)), slow.get(name)]
        self._last = len(self._versions) - 1
        self._tried: dict[int, tuple[Packages, bool | None]] = {0: (fast, False), self._last: (slow, True)}

    def boundary(self, spare_steps: int) -> Boundary:
        """The last release that brought the slowdown, since an earlier one that was fixed is not the user's trouble."""
        pairs = close_in(self._probe, 0, self._last)
        for left in range(spare_steps, 0, -1):
            low, high = pairs[-1]
            if not (coming := list(islice(self._least_known(low, high), left))):
                break
            self._oracle.foresee(filter(None, (self._resolve(each, *self._ends[::-1]) for each in coming)))
            if self._probe(index := coming[0]) is False and index > high:
                pairs = close_in(self._probe, index, min(each for each in self._with(True) if each > index))
        return replace(
            self._boundary_at(*pairs[-1]), wider=tuple(self._boundary_at(*pair) for pair in reversed(pairs[:-1]))
        )

    def _boundary_at(self, low: int, high: int) -> Boundary:
        return Boundary(
            self._tried[low][0],
            self._tried[high][0],
            self._name,
            between=self._named(range(low + 1, high)),
            skipped=self._named(self._with(None)),
            also_slow=self._named(index for index in self._with(True) if index < low),
            untried=self._named(index for index in range(high, self._last) if index not in self._tried),
        )

    def _probe(self, index: int) -> bool | None:
        """With the other packages as on the slow side. Where that does not run, as on the fast side."""
        for base, fallback in (self._ends[::-1], self._ends):
            if index not in self._tried or self._tried[index][1] is None:
                packages = self._resolve(index, base, fallback)
                self._tried[index] = (base, None) if packages is None else (packages, self._oracle.is_slow(packages))
        return self._tried[index][1]

    def _resolve(self, index: int, base: Packages, fallback: Packages) -> Packages | None:
        return self._oracle.resolve(base, {**self._held, self._name: self._versions[index]}, fallback)

    def _least_known(self, low: int, high: int) -> Iterator[int]:
        """The releases after that pair, and then those before it. Each lies furthest from any that is known by then."""
        known = set(self._tried)
        for span in (range(high, self._last), range(low)):
            while untried := [index for index in span if index not in known]:
                known.add(index := max(untried, key=lambda index: min(abs(index - each) for each in known)))
                yield index

    def _with(self, verdict: bool | None) -> list[int]:
        return sorted(index for index, (_, its) in self._tried.items() if its is verdict)

    def _named(self, indexes: Iterable[int]) -> tuple[str, ...]:
        return tuple(str(self._versions[index]) for index in indexes)


def _untangled(oracle: SearchOracle, boundary: Boundary, spare_steps: int) -> Boundary:
    """Where other packages move at the boundary, the guilty release may be one of theirs that the move jumps over."""
    name = boundary.package
    for other in boundary.changes[1:]:
        versions = [other.old, *_between(oracle, other.package, other.old, other.new), other.new]
        # From either side, move it as far towards the other side as the first package lets it.
        for is_slow, near, far in ((True, boundary.slow, boundary.fast), (False, boundary.fast, boundary.slow)):
            held = {name: near.get(name)}
            allowed = [each for each in versions if oracle.accepts(near, name, other.package, each)]
            moved = allowed and oracle.resolve(near, {**held, other.package: allowed[0 if is_slow else -1]}, far)
            if moved and oracle.is_slow(moved) is (not is_slow):
                fast, slow = (moved, near) if is_slow else (near, moved)
                return _Releases(oracle, other.package, fast, slow, held).boundary(spare_steps)
    return boundary


def _between(oracle: SearchOracle, name: str, start: str | None, end: str | None) -> Sequence[str]:
    """In the order from `start` to `end`, which is descending for a downgrade."""
    try:
        if start is None or end is None:
            return ()
        return (
            oracle.releases(name, start, end)
            if Version(start) < Version(end)
            else oracle.releases(name, end, start)[::-1]
        )
    except InvalidVersion:
        return ()
