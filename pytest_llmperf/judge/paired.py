"""The paired rule, for an old and a new side that took turns. docs/method.md explains it.

`old.processes[i]` and `new.processes[i]` are a pair, and their trials of equal `turn` ran next to each other.
Where trials have no `turn`, whole processes alternated.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace as replace_field
from statistics import median
from types import MappingProxyType

import numpy as np
from msgspec.structs import replace

from pytest_llmperf.judge import failures, memory, slow_calls, stretches, turns, unseen, windows
from pytest_llmperf.judge.change import share
from pytest_llmperf.judge.decision import LEAST_GATE, Gate
from pytest_llmperf.judge.judgement import conclude, figures, gated
from pytest_llmperf.judge.pairs import PROCESS_NOISE, PairedChange
from pytest_llmperf.records.formulas import speeds_by_depth
from pytest_llmperf.records.measurement import Kind, Measurement
from pytest_llmperf.records.metrics import METRICS, Tolerances
from pytest_llmperf.records.samples import Process
from pytest_llmperf.records.verdicts import Judgement, MetricVerdict, Verdict

FEWEST_TURNS, MOST_TURNS = 6, 40

# A change is real at this many errors. That is Student's 97.5% at three pairs, and held constant it about halves the
# chance of a false alarm at each later look, so that all looks together add little to the first.
_SURE_ERRORS = 4.3
# A change that is real, or one that passes, must be this many errors clear of its limit.
_CLEAR_ERRORS = 2.0
# The limit for a pass lies this far beyond the gate: at 12.6% for a tolerance of 5%.
_SLACK = 0.07
# An error of this share of a change is as good as none, so a gross slowdown is not timed for long.
_NEGLIGIBLE, _GROSS = 0.1, 0.3


def judge(
    old: Measurement, new: Measurement, tolerances: Tolerances, carried: Mapping[str, float] = MappingProxyType({})
) -> Judgement:
    """Whether the new side passed, improved, regressed or is inconclusive. A `suspect` wants another pair.

    `carried` gives, by metric, the factor by which the old side's cost is already above the last accepted one.
    """
    count = min(len(old.processes), len(new.processes))
    before, after = old.processes[:count], new.processes[:count]
    if new.is_sweep:
        return _judge_sweep(before, after, tolerances, carried)
    return _judge(new.kind, before, after, tolerances, carried)


def estimate(name: str, old: Measurement, new: Measurement) -> PairedChange | None:
    """The change of one metric's cost, from one pair or more. `None` if no pair knows it."""
    if METRICS[name].unit != "bytes":
        return _estimate(name, old.processes, new.processes)
    was, now = METRICS[name].value(old.processes), METRICS[name].value(new.processes)
    if was is None or now is None or not memory.is_comparable([*old.processes, *new.processes]):
        return None
    return PairedChange(math.log(max(now, 1) / max(was, 1)), min(len(old.processes), len(new.processes)))


def wants_more_turns(old: Process, new: Process, tolerances: Tolerances) -> bool:
    """Whether more turns would still sharpen this pair. Only more pairs lessen the noise between processes."""
    taken = min(len(old.trials), len(new.trials))
    if not FEWEST_TURNS <= taken < MOST_TURNS:
        return taken < FEWEST_TURNS
    old, new, is_noisy = turns.as_counted(old), turns.as_counted(new), False
    for name, tolerance in tolerances.items():
        if (METRICS[name].of_trial or name == "token_gap_s") and (value := METRICS[name].value([old])) is not None:
            readings = [
                pair for unqueued in (False, True) for pair in turns.pairs(name, [old], [new], unqueued=unqueued)
            ]
            gate = _gate(name, value, tolerance).worse
            # Beside a gross slowdown, the other metrics need no sharpening.
            if readings and all(
                pair.size > gate + _GROSS and pair.turn_error < _NEGLIGIBLE * pair.size for pair in readings
            ):
                return False
            is_noisy |= bool(readings) and all(
                pair.turn_error > max(PROCESS_NOISE, gate / _SURE_ERRORS, _NEGLIGIBLE * abs(pair.size))
                for pair in readings
            )
    if is_noisy:
        return True
    calls = MetricVerdict(value=None, tolerance=tolerances.get(slow_calls.METRIC, math.inf))
    return 2 * taken < MOST_TURNS and slow_calls.judge(calls, [old], [new], 1.0, paired=True).verdict != "pass"


def _judge(
    kind: Kind | None,
    old: Sequence[Process],
    new: Sequence[Process],
    tolerances: Tolerances,
    carried: Mapping[str, float],
    least_jitter: float = 0.0,
) -> Judgement:
    metrics = _judge_metrics(kind, old, new, tolerances, carried, least_jitter)
    if any(trial.inferred_us for process in (*old, *new) for trial in process.trials):
        # An inferred wait for a core may be sleep, so it can show a slowdown and cannot rule one out.
        before, after = ([*map(turns.as_counted, side)] for side in (old, new))
        for name, counted in _judge_metrics(kind, before, after, tolerances, carried, least_jitter).items():
            if metrics[name].verdict in ("pass", "improved"):
                is_disputed = counted.verdict == "regressed"
                metrics[name] = replace(counted, verdict="inconclusive", reason="too_noisy") if is_disputed else counted
    return conclude(kind, metrics, old, new, carried, paired=True)


def _judge_metrics(
    kind: Kind | None,
    old: Sequence[Process],
    new: Sequence[Process],
    tolerances: Tolerances,
    carried: Mapping[str, float],
    least_jitter: float,
) -> dict[str, MetricVerdict]:
    metrics = figures(kind, old, new)
    for name, shown in gated(kind, metrics, tolerances):
        factor = carried.get(name, 1.0)
        if METRICS[name].unit == "bytes":
            metrics[name] = memory.judge(name, shown, old, new, factor)
        elif name == failures.METRIC:
            metrics[name] = failures.judge(shown, old, new)
        elif name == slow_calls.METRIC:
            metrics[name] = slow_calls.judge(shown, old, new, factor, paired=True)
        elif change := _estimate(name, old, new, least_jitter):
            gate = _gate(name, shown.baseline or 0.0, tolerances[name])
            metrics[name] = _judge_timing(shown, change.times(factor), gate)
    return metrics


def _judge_sweep(
    old: Sequence[Process], new: Sequence[Process], tolerances: Tolerances, carried: Mapping[str, float]
) -> Judgement:
    depths = windows.comparable_depths(old, new)
    speeds = [(speeds_by_depth([before]), speeds_by_depth([after])) for before, after in zip(old, new, strict=True)]
    ratios = np.log([[was[depth] / now[depth] for depth in depths] for was, now in speeds])
    # A stretch is too short to show its own jitter, and may have been picked for looking calm.
    jitter = median(map(stretches.scatter, ratios))

    def judge_stretch(part: Sequence[int], its_tolerances: Tolerances) -> Judgement:
        wanted = set(part)
        before, after = (
            [replace(each, trials=tuple(trial for trial in each.trials if trial.depth in wanted)) for each in side]
            for side in (old, new)
        )
        return _judge("sweep", before, after, its_tolerances, carried, jitter)

    return stretches.judge(old, new, tolerances, carried, depths, np.median(ratios, axis=0), judge_stretch)


def _estimate(
    name: str, old: Sequence[Process], new: Sequence[Process], least_jitter: float = 0.0
) -> PairedChange | None:
    if not (pairs := turns.pairs(name, old, new, least_jitter=least_jitter)):
        return None
    change = PairedChange.of(pairs)
    if name == unseen.METRIC:
        if not (pairs := turns.penalty_pairs(old, new)):
            return None
        # The penalty also grows when known lengths get faster, so it counts only as far as the time itself moved.
        penalty = PairedChange.of(pairs)
        return replace_field(penalty, size=median([0.0, penalty.size, change.size]))
    if not any(trial.queued_us for process in (*old, *new) for trial in process.trials):
        return change
    unqueued = PairedChange.of(turns.pairs(name, old, new, unqueued=True, least_jitter=least_jitter))
    # A neighbour makes both sides wait for a core. Where one side surely waits longer, its own threads are the cause.
    is_fair = abs(unqueued.size - change.size) <= change.margin
    return unqueued if is_fair and unqueued.expected_error < change.expected_error else change


def _gate(name: str, value: float, tolerance: float) -> Gate:
    return Gate.around(name, turns.cost_of(name, value), tolerance)


def _judge_timing(shown: MetricVerdict, change: PairedChange, gate: Gate) -> MetricVerdict:
    verdict, reason = _decide(change, gate)
    low, high = change.interval
    return replace(
        shown,
        verdict=verdict,
        reason=reason,
        change=share(change.size),
        interval=(share(low), share(high)),
        detectable=share(_least_shown(change, gate.worse)),
    )


def _decide(change: PairedChange, gate: Gate) -> tuple[Verdict, str]:
    if change.pairs < 2:
        return "inconclusive", "one_pair"
    if change.size > _least_shown(change, gate.worse):
        return "regressed", "slower"
    if -change.size > _least_shown(change, gate.better):
        return "improved", "faster"
    doubt, slack = _CLEAR_ERRORS * change.error, max(_SLACK, gate.least_slack)
    if change.size <= max(gate.worse, min(doubt, LEAST_GATE)) and change.size + doubt <= gate.worse + slack:
        return "pass", "within_tolerance"
    if change.size - doubt > gate.worse:
        return "inconclusive", "unconfirmed"
    return "inconclusive", "near_tolerance" if doubt <= slack else "too_noisy"


def _least_shown(change: PairedChange, limit: float) -> float:
    return max(_SURE_ERRORS * change.error, limit + _CLEAR_ERRORS * change.error)
