"""The real oracle of a search: it builds each set of packages, and runs the tests in it beside the good one."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from pytest_llmperf.bisect import step
from pytest_llmperf.bisect.journal import Journal
from pytest_llmperf.bisect.scale import Scale
from pytest_llmperf.bisect.session import Session
from pytest_llmperf.environments.installer import InstallError
from pytest_llmperf.environments.pins import Pins
from pytest_llmperf.machine.packages import changes, digest
from pytest_llmperf.records.measurement import Key, Packages
from pytest_llmperf.records.units import some
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner.comparison import Comparison, ids_of
from pytest_llmperf.runner.plan import Plan
from pytest_llmperf.runner.sides import Side


class SearchRunner:
    def __init__(self, session: Session, journal: Journal) -> None:
        self.session = session
        self.reasons: dict[tuple[str, str | None], str] = {}
        """Why a release gave no answer."""
        self.unlisted: dict[str, str] = {}
        """Why a package may have releases that the search does not know."""
        self._journal = journal
        self._sides: dict[str, Side] = {}

    def side(self, packages: Packages) -> Side:
        if (key := digest(packages)) not in self._sides:
            self._sides[key] = Side(self.session.builder.with_packages(packages))
        return self._sides[key]

    def run(
        self, plan: Plan, new: Packages, old: Packages | None, tests: Sequence[str], title: str, about: str
    ) -> Comparison:
        """Nothing is built for what the journal knows. `about` tells apart the plans for the same packages."""
        return self._journal.comparison(
            _key(new, old, tests, about),
            lambda: self.session.run(plan, self.side(new), tests, title, old=self.side(old) if old else None),
        )

    def run_ahead(self, plan: Plan, all_new: Sequence[Packages], tests: Sequence[str], title: str, about: str) -> None:
        """Runs several sets of packages at once. `run()` then has the results, and repeats alone any that failed."""
        keys = [_key(new, None, tests, about) for new in all_new]
        if not any(map(self._journal.knows, keys)):
            comparisons = self.session.run_together(plan, list(map(self.side, all_new)), tests, title)
            for key, comparison in zip(keys, comparisons, strict=True):
                self._journal.add(key, comparison)

    def confirm(
        self,
        old: Packages,
        new: Packages,
        keys: Collection[Key],
        is_notable: Callable[[Outcome], bool] = lambda _: True,
        first_pairs: int | None = None,
    ) -> Comparison:
        """Measures again, since the times that led the search to this pair are biased towards confirming it."""
        return self.run(
            self.session.plan(matters=lambda each: each.key in keys and is_notable(each), first_workers=first_pairs),
            new,
            old,
            ids_of(keys),
            f"confirming {differences(new, old)} against {differences(old, new)}",
            "confirming",
        )


@dataclass
class Steps:
    """The `SearchOracle` of one search, for one measurement."""

    runner: SearchRunner
    scale: Scale
    good: Packages
    bad: Packages
    quick: bool
    _verdicts: dict[str, bool | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._session = self.runner.session
        self._tests, self._about = ids_of([self.scale.outcome.key]), f"step {self.quick}"
        self._resolver = self._session.builder.environments.resolver
        self._verdicts |= {digest(self.good): False, digest(self.bad): True}

    def conflicts(self, packages: Packages) -> Iterable[tuple[str, str]]:
        return self._resolver.conflicts(packages)

    def accepts(self, packages: Packages, name: str, other: str, version: str | None) -> bool:
        return self._resolver.accepts(packages, name, other, version)

    def releases(self, name: str, low: str, high: str) -> Sequence[str]:
        installer = self._session.builder.environments.catalogue.installer
        try:
            found = installer.releases(name, low, high)
        except InstallError as error:
            self.runner.unlisted[name] = str(error)
            return ()
        if installer.unreachable:
            self.runner.unlisted[name] = "an index cannot be reached."
        return found

    def resolve(self, base: Packages, pins: Pins, fallback: Packages) -> Packages | None:
        try:
            return self._resolver.resolve(base, pins, fallback)
        except InstallError as error:
            for name, version in pins.items():
                why = str(error).removeprefix(f"{name} {version} cannot be installed: ")
                self.runner.reasons[name, version] = f"it cannot be installed: {why}"
            return None

    def foresee(self, coming: Iterator[Packages]) -> None:
        at_once = 2 if self.quick and self.scale.counts_side_by_side else 0
        if (both := [each for each in islice(coming, at_once) if digest(each) not in self._verdicts])[1:]:
            title = f"trying {' and '.join(differences(each, self.good) for each in both)}"
            plan = step.counting(self._session.settings, self.scale)
            self.runner.run_ahead(plan, both, self._tests, title, self._about)

    def is_slow(self, packages: Packages) -> bool | None:
        if (key := digest(packages)) not in self._verdicts:
            title = differences(packages, self.good)
            verdict = self._measure(packages, title)
            if isinstance(verdict, str):
                self.runner.reasons |= dict.fromkeys(packages.items(), verdict)
            self._session.progress(f"{title}: {step.in_words(verdict, self.scale)}")
            self._verdicts[key] = verdict if isinstance(verdict, bool) else None
        return self._verdicts[key]

    def _measure(self, packages: Packages, title: str) -> bool | str:
        """The verdict, or why there is none."""

        def run(plan: Plan, with_good: bool) -> Comparison:
            good = self.good if with_good else None
            return self.runner.run(plan, packages, good, self._tests, f"trying {title}", self._about)

        return step.take(self._session.settings, self.scale, run, quick=self.quick)


def _key(new: Packages, old: Packages | None, tests: Sequence[str], about: str) -> str:
    return f"{digest(new)} {old and digest(old)} {about} {tests}"


def differences(packages: Packages, other: Packages) -> str:
    """Such as "transformers 4.53.0, no orjson"."""
    names = [f"{each.package} {each.new}" if each.new else f"no {each.package}" for each in changes(other, packages)]
    return some(names)
