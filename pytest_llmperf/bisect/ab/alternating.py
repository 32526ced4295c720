"""Two sides in alternating fresh processes, until the plugin's rule is sure."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from pytest_llmperf.bisect.ab.protocol import Request
from pytest_llmperf.bisect.ab.sides import Sample, Sampler
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Key, Measurement, Packages
from pytest_llmperf.records.metrics import override_tolerances
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner.judging import judge
from pytest_llmperf.runner.settings import Tolerance
from pytest_llmperf.store.baseline_folder import Store

_MOST_PROCESSES = 8
# The rule reads a side's luck from the spread of its processes. Two are trusted only with a change that is plain.
_FEWEST_PROCESSES = 3
_PLAIN_CHANGE = 0.25


@dataclass
class Tally:
    """The processes of one side."""

    samples: list[Sample] = field(default_factory=list)
    counted: Sequence[Sample] = ()
    """Earlier ones, of which only the counted work is used."""

    def get(self, key: Key) -> Measurement | None:
        """With the processes in which it was valid."""
        parts, earlier = (
            [found for sample in samples if (found := sample.measurements.get(key))]
            for samples in (self.samples, self.counted)
        )
        if not parts:
            return None
        work = next((part.work for part in (*parts, *earlier) if part.work), None)
        return replace(parts[0], work=work, processes=tuple(process for part in parts for process in part.processes))

    def as_it_is(self, key: Key) -> Measurement:
        """Valid or not."""
        return self.get(key) or next(each for each, _ in self._all() if each.key == key)

    @property
    def tolerances(self) -> dict[Key, dict[str, float]]:
        """Of every measurement, valid or not."""
        return {each.key: its for each, its in self._all()}

    @property
    def packages(self) -> Packages:
        return next((sample.suite.packages for sample in self.samples if sample.suite), {})

    def failures(self, besides: "Tally") -> dict[str, str]:
        """By id, why a test failed here, or why only the other side measured it."""
        missing = ids_of(besides.tolerances.keys() - self.tolerances.keys()) if self.samples else ()
        return {test_id: self.samples[0].why_not(test_id) for test_id in missing} | self.failed

    @property
    def failed(self) -> dict[str, str]:
        """By id, why a test failed. A file that cannot be collected counts as one."""
        return {name: why for sample in self.samples for name, why in sample.failed.items()}

    def _all(self) -> Iterator[tuple[Measurement, dict[str, float]]]:
        return (pair for sample in self.samples for test in sample.tests for pair in test.measurements)


@dataclass(frozen=True)
class Rules:
    """What the user has asked for."""

    processes: int | None = None
    tolerance: Tolerance | None = None

    def judge(self, old: Tally, new: Tally, key: Key) -> Outcome:
        return self._judge(old.get(key), old.packages, new, key, in_turns=True)

    def judge_stored(self, new: Tally, store: Store, key: Key) -> Outcome:
        machine = new.as_it_is(key).machine
        baseline = store.find(key, machine) if machine else None
        packages = store.packages(baseline.environment) if baseline else None
        return self._judge(baseline, packages, new, key, in_turns=False)

    def most_processes(self, samples: Sequence[Sample]) -> int:
        """A sample tells of pytest's own setting."""
        suite = samples[0].suite if samples else None
        return self.processes or (suite and suite.processes) or _MOST_PROCESSES

    def _judge(
        self, old: Measurement | None, old_packages: Packages | None, new: Tally, key: Key, *, in_turns: bool
    ) -> Outcome:
        tolerances = override_tolerances(new.tolerances[key], self.tolerance)
        return judge(
            new.as_it_is(key), old, tolerances, old_packages=old_packages, new_packages=new.packages, in_turns=in_turns
        )


@dataclass(frozen=True)
class Comparison:
    old: Tally
    new: Tally
    outcomes: list[Outcome]

    @property
    def regressed(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.verdict == "regressed"]

    def require_both(self, old_name: str, new_name: str) -> None:
        for name, tally in ((new_name, self.new), (old_name, self.old)):
            if not (tally.samples[0].measurements or (tally is self.new and tally.tolerances)):
                raise InputError(f"Nothing was measured on the {name} side: {tally.samples[0].why_not()}")


def take_turns(
    old: Sampler,
    new: Sampler,
    rules: Rules,
    *,
    keys: Collection[Key] | None = None,
    first_new: Sample | None = None,
    counted: tuple[Sequence[Sample], Sequence[Sample]] = ((), ()),
    enough: Callable[[Sequence[Outcome]], bool] = lambda _: False,
) -> Comparison:
    """A test is run until it is settled, or until the settled ones are `enough`. Each side's first process counts work.

    The order is new, old, old, new, and so on, so that a steady drift of the machine favours neither.
    """
    before, after = Tally(counted=counted[0]), Tally(counted=counted[1])
    request = Request(None if keys is None else ids_of(keys), count_work=True)
    after.samples.append(first_new or new(request))
    if after.tolerances:
        before.samples.append(old(request))
    if not (before.samples and before.samples[0].measurements):
        return Comparison(before, after, [])
    while True:
        turns = len(after.samples)
        outcomes = [rules.judge(before, after, key) for key in after.tolerances if keys is None or key in keys]
        settled = [outcome for outcome in outcomes if _is_settled(outcome, turns)]
        tests = ids_of({outcome.key for outcome in outcomes} - {outcome.key for outcome in settled})
        if not tests or enough(settled) or turns >= rules.most_processes(after.samples):
            return Comparison(before, after, outcomes)
        for tally, sampler in ((before, old), (after, new))[:: 1 if turns % 2 else -1]:
            tally.samples.append(sampler(Request(tests)))


def against_baselines(new: Sampler, samples: list[Sample], store: Store, rules: Rules) -> Comparison:
    """As the plugin checks: a suspect gets more processes."""
    tally = Tally(samples)
    while True:
        outcomes = [rules.judge_stored(tally, store, key) for key in tally.tolerances]
        suspects = ids_of(outcome.key for outcome in outcomes if outcome.suspect)
        if not suspects or len(samples) >= (rules.processes or _FEWEST_PROCESSES):
            return Comparison(Tally(), tally, outcomes)
        samples.append(new(Request(suspects)))


def baseline_of(measurement: Measurement, store: Store) -> Measurement | None:
    """This machine's, or else another's."""
    own = measurement.machine and store.find(measurement.key, measurement.machine)
    return own or next(iter(store.on_any_machine(measurement.key)), None)


def ids_of(keys: Iterable[Key]) -> tuple[str, ...]:
    return tuple(sorted({test_id for test_id, _ in keys}))


def _is_settled(outcome: Outcome, turns: int) -> bool:
    if outcome.verdict in ("new", "stale", "invalid"):
        return True
    if outcome.verdict == "inconclusive":
        return turns >= _FEWEST_PROCESSES and not outcome.suspect
    is_plain = any(
        metric.verdict == "regressed" and (metric.interval is None or metric.interval[0] > _PLAIN_CHANGE)
        for metric in outcome.metrics.values()
    )
    return turns >= _FEWEST_PROCESSES - is_plain
