"""The real world of a search: it builds each set of packages, runs the tests in it, and says how far along it is."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from pytest_llmperf.bisect.ab.alternating import Comparison, Tally, ids_of, take_turns
from pytest_llmperf.bisect.ab.protocol import Request
from pytest_llmperf.bisect.ab.session import Session
from pytest_llmperf.bisect.ab.sides import Sample, Sampler
from pytest_llmperf.bisect.journal import Journal
from pytest_llmperf.bisect.steering import Scale
from pytest_llmperf.environments.installer import InstallError
from pytest_llmperf.environments.pins import Pins
from pytest_llmperf.machine.packages import changes, digest
from pytest_llmperf.records.measurement import Key, Packages
from pytest_llmperf.records.verdicts import Outcome

CONFIRMING_STEPS = 4
_MOST_FOR_A_STEP = 4
_NAMED_PACKAGES = 3


class Laboratory:
    def __init__(self, session: Session, journal: Journal) -> None:
        self.session = session
        self.steps_left = 0
        self.reasons: dict[tuple[str, str | None], str] = {}
        """Why a release gave no answer."""
        self.unlisted: dict[str, str] = {}
        """Why a package may have releases that the search does not know."""
        self._journal = journal
        self._tallies: defaultdict[str, Tally] = defaultdict(Tally)

    def tally(self, packages: Packages) -> Tally:
        return self._tallies[digest(packages)]

    def sampler(self, packages: Packages, title: str) -> Sampler:
        def run(request: Request) -> Sample:
            left = self.session.left(max(self.steps_left, 1))
            self.session.progress(f"{title} (about {left})" if self.session.process_s else title)
            return self.session.sample(self.session.side_with(packages), request)

        def sample(request: Request) -> Sample:
            tally = self.tally(packages)
            # Work repeats, so it is counted once.
            counted = {key[0] for each in tally.samples for key, its in each.measurements.items() if its.work}
            if request.tests and counted.issuperset(request.tests):
                request = Request(request.tests)
            tally.samples.append(self._journal.sample(packages, request, run))
            self.steps_left -= 1
            return tally.samples[-1]

        return sample

    def confirm(
        self,
        old: Packages,
        new: Packages,
        keys: Collection[Key],
        *,
        titles: tuple[str, str] | None = None,
        first_new: Sample | None = None,
        enough: Callable[[Sequence[Outcome]], bool] = lambda _: False,
    ) -> Comparison:
        """On fresh processes. Those that steered the search here would flatter its choice."""
        titles = titles or (differences(old, new), differences(new, old))
        return take_turns(
            self.sampler(old, f"confirming: {titles[0]}"),
            self.sampler(new, f"confirming: {titles[1]}"),
            self.session.rules,
            keys=keys,
            first_new=first_new,
            counted=(self.tally(old).samples, self.tally(new).samples),
            enough=enough,
        )


@dataclass
class Steps:
    """The `World` of one search, for one measurement."""

    laboratory: Laboratory
    scale: Scale
    good: Packages
    bad: Packages
    hasty: bool
    _verdicts: dict[str, bool | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._session = self.laboratory.session
        self._resolver = self._session.environments.resolver
        self._verdicts |= {digest(self.good): False, digest(self.bad): True}

    def conflicts(self, packages: Packages) -> Iterable[tuple[str, str]]:
        return self._resolver.conflicts(packages)

    def accepts(self, packages: Packages, name: str, other: str, version: str | None) -> bool:
        return self._resolver.accepts(packages, name, other, version)

    def releases(self, name: str, low: str, high: str) -> Sequence[str]:
        installer = self._session.environments.catalogue.installer
        try:
            found = installer.releases(name, low, high)
        except InstallError as error:
            self.laboratory.unlisted[name] = str(error)
            return ()
        if installer.unreachable:
            self.laboratory.unlisted[name] = "an index cannot be reached."
        return found

    def resolve(self, base: Packages, pins: Pins, fallback: Packages) -> Packages | None:
        try:
            return self._resolver.resolve(base, pins, fallback)
        except InstallError as error:
            for name, version in pins.items():
                why = str(error).removeprefix(f"{name} {version} cannot be installed: ")
                self.laboratory.reasons[name, version] = f"it cannot be installed: {why}"
            return None

    def expect(self, steps: int) -> None:
        self.laboratory.steps_left = steps + CONFIRMING_STEPS

    def is_slow(self, packages: Packages) -> bool | None:
        if (key := digest(packages)) not in self._verdicts:
            title = differences(packages, self.good)
            verdict = self._measure(packages, title)
            if isinstance(verdict, str):
                self.laboratory.reasons |= dict.fromkeys(packages.items(), verdict)
            word = {True: "slow", False: "fast"}[verdict] if isinstance(verdict, bool) else f"skipped, since {verdict}"
            self._session.progress(f"{title}: {word}")
            self._verdicts[key] = verdict if isinstance(verdict, bool) else None
        return self._verdicts[key]

    def _measure(self, packages: Packages, title: str) -> bool | str:
        """The verdict, or why there is none."""
        key, laboratory = self.scale.outcome.key, self.laboratory
        tally, request = laboratory.tally(packages), Request(ids_of([key]), count_work=True)
        most = min(_MOST_FOR_A_STEP * (2 - self.hasty), self._session.rules.most_processes(tally.samples))
        while True:
            step, fast = tally.get(key), laboratory.tally(self.good).get(key)
            if step and fast:
                final = len(step.processes) >= most
                verdict = self.scale.is_slow(step, fast, hasty=self.hasty, final=final)
                if verdict is not None or final:
                    return "it is too noisy to tell" if verdict is None else verdict
                # The machine drifts, so the fast end is measured again beside it.
                laboratory.steps_left += 2
                laboratory.sampler(self.good, "trying the good side again")(request)
            sample = laboratory.sampler(packages, f"trying {title}")(request)
            if key not in sample.measurements:
                return f"it cannot run: {sample.why_not(key[0]).splitlines()[0]}"


def differences(packages: Packages, other: Packages) -> str:
    """Such as "transformers 4.53.0, no orjson"."""
    names = [f"{each.package} {each.new}" if each.new else f"no {each.package}" for each in changes(other, packages)]
    more = len(names) - _NAMED_PACKAGES
    return ", ".join(names[:_NAMED_PACKAGES]) + (f" and {more} more" if more > 0 else "")
