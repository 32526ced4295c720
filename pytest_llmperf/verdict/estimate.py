"""By how much a timing changed, and how sure that is. All figures are logarithms of ratios."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from statistics import median

import numpy as np

from pytest_llmperf.verdict.change import Change
from pytest_llmperf.verdict.model import Point, Side, compare, forecast
from pytest_llmperf.verdict.readings import Sample, Way, deviation
from pytest_llmperf.verdict.witnesses import contention, cpu_share, obstacles

# Even on a calm host, processes differ by about this much once the probe is allowed for.
_LEAST_LUCK = 0.013
# The luck that goes with each unit of jitter. A median follows a slow spell much further than the fast end does.
_LUCK = {"floor": 0.4, "fast": 0.4, "typical": 1.0}
# The longest of many waits is whichever met the worst moment, so it has this many times the luck.
_GAP_LUCK = 2.0
# What a reading rises by with each unit of jitter, when a host grows noisy.
_UNREST = {"floor": 0.3, "fast": 0.7, "typical": 1.2}
# A process's own jitter is blended with the usual one, which weighs as much as this many trials.
_PRIOR_TRIALS = 3
# Fewer trials than this cannot show their jitter, so it is assumed. One long wait, or one load, varies most.
_TRIALS_FOR_JITTER = 3
_BLIND_JITTER = {"token_gap_s": 0.3, "load_s": 0.1, "first_call_s": 0.1}
_BLIND_TIMING_JITTER = 0.06
# Being descheduled costs more than the wait itself, since the caches go cold.
_CONTENTION_FACTOR = 1.5
# Two readings disagree if they lie this many standard errors apart.
_DISAGREEMENT = 2.0
# Steeper than inverse variance, which suits independent errors: here a vaguer reading adds little that is new.
_BLEND_POWER = 4


def estimate_change(metric: str, baseline: Sequence[Sample], run: Sequence[Sample]) -> Change:
    """By the most precise reading that no more complete one contradicts."""
    processes = [sample.process for sample in baseline]
    hindered = obstacles([sample.process for sample in run], processes)
    delays = [_contention(sample) for sample in baseline]
    delays += [_contention(sample) + sum(each.delay for each in met) for sample, met in zip(run, hindered, strict=True)]
    most_share = cpu_share(processes)
    changes = []
    for way in _ways([*baseline, *run]):
        points = _points(metric, way, [*baseline, *run], delays)
        old, new = Side(points[: len(baseline)]), Side(points[len(baseline) :])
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


def forecast_change(metric: str, baseline: Sequence[Sample], processes: int) -> Change:
    """What a run of so many processes like the baseline's own would give."""
    most_share = cpu_share([sample.process for sample in baseline])
    delays = [_contention(sample) for sample in baseline]
    changes = []
    for way in _ways(baseline):
        side = Side(_points(metric, way, baseline, delays))
        changes.append(forecast(side, processes, min(most_share, _steadiness(way, [baseline])), most_share))
    return min(changes, key=lambda change: change.width)


def _ways(samples: Sequence[Sample]) -> list[Way]:
    """Those in which every process could be read, the most complete first."""
    return [way for way in samples[0].readings if all(way in sample.readings for sample in samples)]


def _points(metric: str, way: Way, samples: Sequence[Sample], delays: Sequence[float]) -> list[Point]:
    """Jitter between a process's trials predicts how far its luck takes it from other processes."""
    readings = [sample.readings[way] for sample in samples]
    seen = [reading.jitter for reading in readings if len(reading.trial_costs) >= _TRIALS_FOR_JITTER]
    usual = median(seen) if seen else 0.0
    has_probe = all(reading.probe is not None for reading in readings)
    luck = _LUCK[way] * (_GAP_LUCK if metric == "token_gap_s" else 1.0)
    points = []
    for sample, reading, delay in zip(samples, readings, delays, strict=True):
        count = len(reading.trial_costs)
        if count >= _TRIALS_FOR_JITTER:
            jitter_squared = (count * reading.jitter**2 + _PRIOR_TRIALS * usual**2) / (count + _PRIOR_TRIALS)
        else:
            jitter_squared = max(usual, _BLIND_JITTER.get(metric, _BLIND_TIMING_JITTER)) ** 2
        variance = _LEAST_LUCK**2 + jitter_squared * (luck**2 + 1 / count)
        unrest = _UNREST[way] * max(reading.jitter, sample.readings["fast"].jitter if way == "typical" else 0.0)
        points.append(Point(reading.cost, reading.probe if has_probe else None, variance, delay, unrest))
    return points


def _steadiness(way: Way, sides: Sequence[Sequence[Sample]]) -> float:
    """How much the cost varies, over how much the probe does. Work that is steadier than the host owes it little."""
    costs = sum(deviation([sample.readings[way].trial_costs for sample in side]) for side in sides)
    probes = sum(deviation([sample.trial_probes for sample in side]) for side in sides)
    return costs / probes if probes else 1.0


def _contention(sample: Sample) -> float:
    obstacle = contention(sample.process)
    return _CONTENTION_FACTOR * obstacle.delay if obstacle else 0.0
