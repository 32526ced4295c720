"""By how much a timing changed, and how sure that is. All figures are logarithms of ratios."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from statistics import median

import numpy as np

from pytest_llmperf.judge.change import Change
from pytest_llmperf.judge.interference import contention, cpu_share, new_interference
from pytest_llmperf.judge.model import ProcessCost, WeightedMean, compare, forecast
from pytest_llmperf.judge.readings import TRIALS_FOR_JITTER, ProcessReading, Way, deviation
from pytest_llmperf.records.metrics import METRICS

# Even on a calm host, processes differ by about this much once the probe is allowed for.
_LEAST_PROCESS_NOISE = 0.013
# The process noise for each unit of jitter.
_NOISE_PER_JITTER = 0.4
# What a reading rises by with each unit of jitter, when a host grows noisy.
_NOISE_BIAS = {"floor": 0.3, "fast": 0.7, "typical": 1.2}
# A process's own jitter is blended with the usual one, which weighs as much as this many trials.
_PRIOR_TRIALS = 3
# Being descheduled costs more than the wait itself, since the caches go cold.
_CONTENTION_FACTOR = 1.5
# Two readings disagree if they lie this many standard errors apart.
_DISAGREEMENT = 2.0
# Steeper than inverse variance, which suits independent errors: here a vaguer reading adds little that is new.
_BLEND_POWER = 4


def estimate_change(metric: str, baseline: Sequence[ProcessReading], run: Sequence[ProcessReading]) -> Change:
    """By the most precise reading that no more complete one contradicts."""
    processes = [each.process for each in baseline]
    interference = new_interference([each.process for each in run], processes)
    delays = [_contention(each) for each in baseline]
    delays += [_contention(each) + sum(one.delay for one in met) for each, met in zip(run, interference, strict=True)]
    most_share = cpu_share(processes)
    changes = []
    for way in _ways([*baseline, *run]):
        points = _points(metric, way, [*baseline, *run], delays)
        old, new = WeightedMean(points[: len(baseline)]), WeightedMean(points[len(baseline) :])
        changes.append(compare(old, new, min(most_share, _steadiness(way, [baseline, run])), most_share))

    def is_upheld(index: int) -> bool:
        change = changes[index]
        return all(
            abs(change.size - other.size) <= _DISAGREEMENT * math.hypot(change.error, other.error)
            for other in changes[:index]
        )

    upheld = [changes[index] for index in takewhile(is_upheld, range(len(changes)))]
    best = min(upheld, key=lambda change: change.width)
    # The readings share their trials, so a blend steadies the estimate but earns no smaller error.
    weights = [change.width**-_BLEND_POWER for change in upheld]
    size, measured = np.average([(change.size, change.measured) for change in upheld], axis=0, weights=weights)
    return replace(best, size=float(size), measured=float(measured))


def forecast_change(metric: str, baseline: Sequence[ProcessReading], processes: int) -> Change:
    """What a run of so many processes like the baseline's own would give."""
    most_share = cpu_share([each.process for each in baseline])
    delays = [_contention(each) for each in baseline]
    changes = []
    for way in _ways(baseline):
        side = WeightedMean(_points(metric, way, baseline, delays))
        changes.append(forecast(side, processes, min(most_share, _steadiness(way, [baseline])), most_share))
    return min(changes, key=lambda change: change.width)


def _ways(processes: Sequence[ProcessReading]) -> list[Way]:
    """Those in which every process could be read, the most complete first."""
    return [way for way in processes[0].readings if all(way in each.readings for each in processes)]


def _points(metric: str, way: Way, processes: Sequence[ProcessReading], delays: Sequence[float]) -> list[ProcessCost]:
    """Jitter between a process's trials predicts how far its noise takes it from other processes."""
    readings = [each.readings[way] for each in processes]
    seen = [reading.jitter for reading in readings if len(reading.trial_costs) >= TRIALS_FOR_JITTER]
    usual = median(seen) if seen else 0.0
    has_probe = all(reading.probe is not None for reading in readings)
    points = []
    for each, reading, delay in zip(processes, readings, delays, strict=True):
        count = len(reading.trial_costs)
        if count >= TRIALS_FOR_JITTER:
            jitter_squared = (count * reading.jitter**2 + _PRIOR_TRIALS * usual**2) / (count + _PRIOR_TRIALS)
        else:
            jitter_squared = max(usual, METRICS[metric].assumed_jitter) ** 2
        variance = _LEAST_PROCESS_NOISE**2 + jitter_squared * (_NOISE_PER_JITTER**2 + 1 / count)
        noise_bias = _NOISE_BIAS[way] * max(reading.jitter, each.readings["fast"].jitter if way == "typical" else 0.0)
        points.append(ProcessCost(reading.cost, reading.probe if has_probe else None, variance, delay, noise_bias))
    return points


def _steadiness(way: Way, sides: Sequence[Sequence[ProcessReading]]) -> float:
    """How much the cost varies, over how much the probe does. Work that is steadier than the host owes it little."""
    costs = sum(deviation([each.readings[way].trial_costs for each in side]) for side in sides)
    probes = sum(deviation([each.trial_probes for each in side]) for side in sides)
    return costs / probes if probes else 1.0


def _contention(reading: ProcessReading) -> float:
    found = contention(reading.process)
    return _CONTENTION_FACTOR * found.delay if found else 0.0


def wants_more_turns(old, new, tolerances) -> bool:  # type: ignore[no-untyped-def]
    from pytest_llmperf.judge import paired

    return any(paired.wants_more_turns(a, b, tolerances) for a, b in zip(old.processes, new.processes, strict=False))
