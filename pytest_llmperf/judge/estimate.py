"""The change in a timing, with its standard error.

Each worker is one sample, since its trials share its noise. If the old side ran too, each pair of workers is one.
"Jitter" is the standard deviation from trial to trial within a worker.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from pytest_llmperf.judge import allowances, comparability, counts, parts, student
from pytest_llmperf.judge.allowances import Allowance
from pytest_llmperf.judge.costs import Costs, Rows, by_worker, costs_of
from pytest_llmperf.judge.gate import Gate
from pytest_llmperf.judge.machine_state import worst_interference
from pytest_llmperf.judge.readings import Reading
from pytest_llmperf.judge.sides import Sides
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.metrics import METRICS, Tolerances, gates

# With this many workers, one that is slow by chance shows in their spread.
FULL_RUN = 3
# A single worker can be this much slower or faster than all of the other side's by chance, for its whole life.
_ODD_WORKER = 0.12
# A sweep that runs this long averages over the host's slow periods, as several workers would.
_OUTLASTS_SLOW_PERIODS_US = 300e6
# The one-sided confidence of each end of the reported interval, which makes it a 95% confidence interval.
_SHOWN = 0.975
# The confidence of the upper bound that a pass needs. Pairs need more, since they are tested after every few turns.
_CLEAR, _CLEAR_IN_PAIRS = 0.95, 0.975
# The standard deviation between fresh processes. Timing them for longer does not reduce it.
_PROCESS_NOISE = 0.015
# That prior knowledge adds this many degrees of freedom to those of the workers' own spread.
_PRIOR_FREEDOM = 2
# The share of a worker's trials that is left out at each end. Beside a neighbour, half of all turns can be disturbed.
_TRIMMED = 0.3
# Few trials underestimate the jitter, so its variance is widened by 1 + this number / its degrees of freedom.
_FEW_TRIALS = 6
# Without turns, this share of the jitter comes from slow periods that outlast a worker.
_LASTING_JITTER = 0.4
# Unpaired workers of one side ran at about the same time, so this share of their variance does not average out.
_SHARED, _SHARED_WITHOUT_PROBE = 0.15, 0.7
# More turns are worth taking while jitter makes up this share of a worker's variance.
_WORTH_MORE_TURNS = 0.2
# A change this small passes any gate if it is within the noise of pairs or of a full run, and a pass ignores this much
# of an allowance. Otherwise hardly anything would pass a tolerance of 0%.
LEAST_GATE = 0.025


@dataclass(frozen=True)
class Estimate:
    """The change in one reading."""

    size: float
    """The logarithm of the new cost over the old."""
    error: float
    """The standard error."""
    freedom: float
    """The degrees of freedom of that error."""
    workers: int
    """On the new side."""
    trials: int
    paired: bool
    wants_turns: bool
    """More trials would still shrink the last worker's variance notably."""
    allowances: tuple[Allowance, ...] = ()
    luck: float = 0.0
    """What chance may have added: an odd worker among few, or picking the worst of many parts."""

    def margin(self, confidence: float = _SHOWN) -> float:
        return student.quantile(confidence, self.freedom) * self.error

    @property
    def may_add(self) -> float:
        return max((each.adds for each in self.allowances), default=0.0)

    @property
    def may_hide(self) -> float:
        return max((each.hides for each in self.allowances), default=0.0)

    @property
    def interval(self) -> tuple[float, float]:
        margin = max(self.margin(), self.luck)
        return self.size - margin - self.may_add, self.size + margin + self.may_hide

    def allows(self, size: float) -> bool:
        """Whether that change lies within the confidence interval, widened by the allowances."""
        return -self.margin() - self.may_add <= size - self.size <= self.margin() + self.may_hide

    def is_within(self, gate: Gate) -> bool:
        """Whether the change is within the gate, and its upper confidence bound within the gate plus its slack."""
        # An error that is large enough to matter here comes from jitter, so the trials add degrees of freedom too.
        freedom = round(self.freedom + self.trials / _FEW_TRIALS)
        noise = self.error * student.quantile(_CLEAR_IN_PAIRS if self.paired else _CLEAR, freedom)
        hidden = max((each.hides for each in self.allowances if each.holds_up_a_pass), default=0.0)
        has_spread = self.paired or self.workers >= FULL_RUN
        is_small = self.size <= max(gate.worse, min(noise, LEAST_GATE) * has_spread)
        # A run may look faster only because the old side met a slow period, so a gain counts only in part.
        most = max(self.size, min(-gate.slack, self.size / 2)) + noise + max(0.0, hidden - LEAST_GATE)
        return is_small and most <= gate.worse + gate.slack


@dataclass(frozen=True)
class Timing:
    """One metric of a whole measurement, or of a part of it."""

    best: Estimate
    """The estimate from the reading with the narrowest interval. Reports show this one."""
    mean: Estimate
    """From the narrowest of the readings that cover all of the code's time."""
    clock: Estimate
    """From the raw times."""
    gate: Gate
    part: parts.Part | None = None


class _Sample(NamedTuple):
    """One worker, or one pair."""

    cost: float
    variance: float
    of_jitter: float
    """The part of the variance that more trials would remove."""
    delay: float = 0.0
    """How much the machine's counters say that the worker may have been slowed."""


def timings(name: str, sides: Sides, tolerance: float) -> Iterator[Timing]:
    """The timing of the whole, then of each part that looks slower than the rest. Empty if a side lacks the metric."""
    if table := costs_of(name, sides):
        common = (*allowances.of_the_host(sides), *allowances.of_drift(table, sides))
        yield _timing(name, table, sides, tolerance, common)
        for part in parts.suspicious(name, table, sides, tolerance):
            yield _timing(name, part.costs, sides, tolerance, common, part)


def wants_more_turns(old: Measurement, new: Measurement, tolerances: Tolerances) -> bool:
    """Whether more turns of the last workers would sharpen a timing that is in doubt.

    Turns reduce only the jitter. The noise between processes takes more workers.
    """
    sides = Sides(old, new, paired=True)
    for name, tolerance in comparability.for_these_items(old, new, gates(new, tolerances)).items():
        if name == counts.SLOW_CALLS:
            if (found := counts.count(name, sides, tolerance)) and found.is_worse and found.doubt:
                return True
        elif new.kind not in METRICS[name].ungated_in and (METRICS[name].of_trial or name == "token_gap_s"):
            for timing in timings(name, sides, tolerance):
                if any(each.wants_turns and not each.is_within(timing.gate) for each in (timing.best, timing.mean)):
                    return True
    return False


def _timing(
    name: str, table: Costs, sides: Sides, tolerance: float, common: Sequence[Allowance], part: parts.Part | None = None
) -> Timing:
    """Estimates the change in each reading.

    A reading is dropped if it lies outside the confidence interval of an earlier one that leaves no time out.
    """
    upheld: list[tuple[float, Reading, Estimate]] = []
    for reading in table.readings:
        own = _estimate(table, reading, sides)
        if all(other.allows(own.size) for _, its, other in upheld if its.is_mean and not its.is_quick):
            upheld.append((2 * own.margin() + own.may_add + own.may_hide, reading, own))

    def final(own: Estimate) -> Estimate:
        size, luck = own.size + math.log(sides.carried(name)), own.luck + (part.luck if part else 0.0)
        return replace(own, size=size, luck=luck, allowances=(*own.allowances, *common))

    steadiest = sorted(upheld, key=lambda each: each[0])
    mean = next(own for _, reading, own in steadiest if reading.is_mean)
    gate = Gate.around(name, math.exp(table.level), tolerance)
    return Timing(final(steadiest[0][2]), final(mean), final(upheld[0][2]), gate, part)


def _estimate(table: Costs, reading: Reading, sides: Sides) -> Estimate:
    """The inverse-variance weighted mean of the samples, new minus old.

    Its standard error is the larger of what the samples' variances predict and what their spread shows.
    """
    delays = ([], []) if reading.less_wait else sides.delays
    groups = [_samples(table, reading, rows, its) for rows, its in zip(table.sides(), delays, strict=False)]
    if sides.paired and not table.in_turns and (pairs := groups[0].keys() & groups[1].keys()):
        groups = [{each: _difference(groups[0][each], groups[1][each]) for each in sorted(pairs)}]
    shared = 0.0 if sides.paired else _SHARED if table.has_probe else _SHARED_WITHOUT_PROBE
    means, variance, squares, by_weight = [], 0.0, 0.0, 0.0
    for group in groups:
        weights = [1 / each.variance for each in group.values()]
        total = math.fsum(weights)
        cost = _mean([each.cost for each in group.values()], weights)
        means.append((cost, _mean([each.delay for each in group.values()], weights)))
        by_weight += total**2 / math.fsum(weight**2 for weight in weights) - 1
        variance += (1 - shared) / total + shared * total / math.fsum(weight**2 for weight in weights)
        squares += math.fsum((each.cost - cost) ** 2 / each.variance for each in group.values())
    # Pairs are differences already, so a negative delay is the old side's.
    (old, old_delay), (new, new_delay) = [(0.0, 0.0), *means][-2:]
    old_delay, new_delay = (-new_delay, 0.0) if new_delay < 0 else (old_delay, new_delay)
    freedom, last = sum(len(group) - 1 for group in groups), [*groups[-1].values()][-1]
    excess, workers = max(1.0, squares / max(1, freedom)), len(groups[-1])
    is_long = sides.new.is_sweep and _duration_us(sides, table) >= _OUTLASTS_SLOW_PERIODS_US
    return Estimate(
        size=new - old,
        error=math.sqrt(variance * excess),
        # Pairs differ in their number of turns, so their degrees of freedom come from the effective sample size.
        freedom=round((by_weight if table.in_turns else freedom) + _PRIOR_FREEDOM / excess, 1) + FULL_RUN * is_long,
        workers=workers,
        trials=len(table.worker),
        paired=sides.paired,
        luck=0.0 if is_long else _ODD_WORKER / (workers if workers < FULL_RUN else (1 + freedom) ** 2),
        wants_turns=last.of_jitter > _WORTH_MORE_TURNS * last.variance,
        allowances=(allowances.of_the_probe(reading), *_of_counters(sides, old_delay, new_delay)),
    )


def _samples(table: Costs, reading: Reading, rows: Rows, delays: Sequence[float]) -> dict[int, _Sample]:
    """One for each worker. Few trials can look steady by chance, so each gets at least its side's median jitter."""
    workers = by_worker(table.worker[rows], reading.costs[rows])
    found = {worker: _trimmed(costs, is_quick=reading.is_quick) for worker, costs in workers.items()}
    for worker, members in by_worker(table.worker[rows], table.part[rows]).items():
        if steps := _within_parts(workers[worker], members):
            found[worker] = found[worker][0], _trimmed(steps, is_quick=False)[1] / math.sqrt(2)
    usual = median(jitter for _, jitter in found.values())
    freedom = sum(len(costs) - 1 for costs in workers.values())
    if freedom > 1 and not table.knows_jitter:
        doubt = 1 + _FEW_TRIALS / freedom
    else:  # The more workers there are to show their own spread, the less the assumed jitter counts.
        doubt, usual = 1.0, max(usual, table.jitter / math.sqrt(len(workers)))
    of_processes = _PROCESS_NOISE**2 * (2 if table.in_turns else 1)
    lasting = 0.0 if table.in_turns else _LASTING_JITTER**2 / (len(workers) if table.has_probe else 1)
    samples, least_delay = {}, min(delays, default=0.0)
    for worker, (cost, jitter) in found.items():
        of_a_trial, delay = doubt * max(jitter, usual) ** 2, delays[worker] if delays else 0.0
        of_jitter = of_a_trial / len(workers[worker])
        variance = of_processes + of_jitter + lasting * of_a_trial + (delay - least_delay) ** 2
        samples[worker] = _Sample(cost, variance, of_jitter, delay)
    return samples


def _within_parts(costs: Sequence[float], members: Sequence[float]) -> list[float]:
    """The differences between consecutive trials of the same part, if several parts repeat. Otherwise empty.

    Jitter is estimated from these, since parts that slowed down by different amounts are not noise.
    """
    ordered = sorted(zip(members, costs, strict=True), key=lambda each: each[0])
    steps = [after - before for (part, before), (other, after) in pairwise(ordered) if part == other]
    return steps if len(costs) / 2 <= len(steps) < len(costs) - 1 else []


def _trimmed(costs: Sequence[float], *, is_quick: bool) -> tuple[float, float]:
    """The trimmed mean and the jitter, which is Yuen's standard error of that mean times the root of the count."""
    ordered, count, cut = sorted(costs), len(costs), _TRIMMED * (len(costs) - 1)
    low, high = (0, int(2 * cut)) if is_quick else (int(cut), int(cut))
    kept = ordered[low : count - high]
    clipped = [kept[0]] * low + kept + [kept[-1]] * high
    centre = sum(clipped) / count
    squares = sum((each - centre) ** 2 for each in clipped)
    return sum(kept) / len(kept), math.sqrt(squares * count / (len(kept) * max(1, len(kept) - 1)))


def _mean(values: Sequence[float], weights: Sequence[float]) -> float:
    return math.fsum(value * weight for value, weight in zip(values, weights, strict=True)) / math.fsum(weights)


def _duration_us(sides: Sides, table: Costs) -> int:
    return sum(trial.whole_us for trial in sides.new.trials if trial.depth in table.levels)


def _difference(old: _Sample, new: _Sample) -> _Sample:
    return _Sample(
        new.cost - old.cost, old.variance + new.variance, old.of_jitter + new.of_jitter, new.delay - old.delay
    )


def _of_counters(sides: Sides, old_delay: float, new_delay: float) -> Iterator[Allowance]:
    """Allowances for the delays that the machine's counters show.

    Their effect is erratic, so a delay on the other side cancels at most half of one.
    """
    if new_delay:
        worst = next(iter(worst_interference(sides.new.processes, sides.old.processes).values()), None)
        adds = max(new_delay - old_delay, new_delay / 2)
        yield Allowance(worst.reason, adds, lasting=worst.lasting) if worst else Allowance(None, adds)
    if old_delay:
        yield Allowance("baseline_contended", hides=max(old_delay - new_delay, old_delay / 2))
