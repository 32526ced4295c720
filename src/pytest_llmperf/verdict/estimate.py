"""By how much a timing changed, and how sure that is. All figures are logarithms of ratios.

The model: a process's reading is its side's level, plus the host's share of the probe, plus the process's luck.
Jitter between trials predicts the size of that luck, and the spread seen between processes corrects the prediction.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

import numpy as np
from scipy.special import stdtrit

from pytest_llmperf.verdict.readings import Floats, Reading, Sample
from pytest_llmperf.verdict.witnesses import contention, cpu_share, obstacles

# Even on a calm host, processes differ by about this much once the probe is allowed for.
_LEAST_LUCK = 0.015
# The processes of a side run back to back, so some luck is common to them and no number of them averages it out.
_COMMON_LUCK = 0.005
# The luck that goes with each unit of jitter. A median follows a slow spell much further than the fast end does.
_FAST_LUCK, _TYPICAL_LUCK = 0.4, 1.0
# The prediction weighs as much as this many processes, since five alone can understate the spread.
_PRIOR_PROCESSES = 4
# A process's own jitter is blended with the usual one, which weighs as much as this many trials.
_PRIOR_TRIALS = 3
# Jitter to assume where fewer trials than this cannot show it. One long wait, or one load, varies most.
_TRIALS_FOR_JITTER = 3
_BLIND_JITTER = {"token_gap_s": 0.3, "load_s": 0.1, "first_call_s": 0.1}
_BLIND_TIMING_JITTER = 0.06
# A crowded host slowed decoding 3.1 times and the probe 2.7 times: caches suffer more than a small loop does.
_MOST_HOST_SHARE = 1.3
# Likewise, being descheduled costs more than the wait itself.
_CONTENTION_FACTOR = 1.5
# The fitted host share is trusted for this many standard deviations of the baseline's probe.
_PROBE_REACH = 3.0
# The two readings disagree if they lie this many standard errors apart.
_DISAGREEMENT = 2.0


@dataclass(frozen=True)
class Change:
    """A run's cost against the baseline's."""

    size: float
    """The best estimate, with the host's part taken out."""
    measured: float
    """With the host's part left in."""
    error: float
    freedom: float
    host: float = 0.0
    """What the probe's change would amount to if all CPU time followed it."""
    excused: float = 0.0
    """How much of `size` may yet be the machine's doing."""
    hidden: float = 0.0
    """How much more the machine may be hiding."""

    def margin(self, confidence: float) -> float:
        return _student(self.freedom, confidence) * self.error

    def low(self, confidence: float) -> float:
        return self.size - self.margin(confidence) - self.excused

    def high(self, confidence: float) -> float:
        return self.size + self.margin(confidence) + self.hidden

    def times(self, factor: float) -> "Change":
        return replace(self, size=self.size + math.log(factor), measured=self.measured + math.log(factor))


def estimate_change(metric: str, baseline: Sequence[Sample], run: Sequence[Sample]) -> Change:
    """By the more precise reading, or by the typical one if they disagree: that is what a user feels."""
    processes = [sample.process for sample in baseline]
    old_delays = [_contention(sample) for sample in baseline]
    new_delays = [
        _contention(sample) + sum(each.delay for each in obstacles(sample.process, processes)) for sample in run
    ]
    most_share = cpu_share(processes)
    share = min(most_share, _steadiness([baseline, run]))
    changes = []
    for fast in (True, False):
        points = _points(metric, [*baseline, *run], [*old_delays, *new_delays], fast=fast)
        changes.append(_compare(_Side(points[: len(baseline)]), _Side(points[len(baseline) :]), share, most_share))
    by_fast, by_typical = changes
    if abs(by_typical.size - by_fast.size) > _DISAGREEMENT * math.hypot(by_fast.error, by_typical.error):
        return by_typical
    return min(changes, key=lambda change: change.error)


def forecast_change(metric: str, baseline: Sequence[Sample], processes: int) -> Change:
    """What a run of so many processes like the baseline's own would give."""
    most_share = cpu_share([sample.process for sample in baseline])
    share = min(most_share, _steadiness([baseline]))
    changes = []
    for fast in (True, False):
        side = _Side(_points(metric, baseline, [_contention(sample) for sample in baseline], fast=fast))
        fit = _fit([side], share, most_share)
        error = math.sqrt(fit.scale * side.variance * (1 + len(baseline) / processes) + _COMMON_LUCK**2)
        changes.append(Change(0.0, 0.0, error, fit.freedom, excused=side.delay / 2, hidden=side.delay / 2))
    return min(changes, key=lambda change: change.error)


@dataclass(frozen=True)
class _Point:
    """One process."""

    cost: float
    probe: float
    variance: float
    delay: float


class _Side:
    """Weighted means over the processes of the baseline or of the run. Calm, unhindered ones count most."""

    def __init__(self, points: Sequence[_Point]) -> None:
        self.points = points
        # A delay that all processes share is no reason to prefer one of them.
        least_delay = min(point.delay for point in points)
        self.weights = [1 / (point.variance + (point.delay - least_delay) ** 2) for point in points]
        self.variance = 1 / math.fsum(self.weights)
        self.cost = self._mean([point.cost for point in points])
        self.probe = self._mean([point.probe for point in points])
        self.delay = self._mean([point.delay for point in points])

    def _mean(self, values: Sequence[float]) -> float:
        return self.variance * math.fsum(weight * value for weight, value in zip(self.weights, values, strict=True))


@dataclass(frozen=True)
class _Fit:
    share: float
    """By how much the cost follows the probe."""
    share_variance: float
    scale: float
    """The variance between processes, over the predicted one."""
    freedom: float


def _compare(old: _Side, new: _Side, share: float, most_share: float) -> Change:
    fit = _fit([old, new], share, most_share)
    measured, probe = new.cost - old.cost, new.probe - old.probe
    variance = fit.scale * (old.variance + new.variance) + fit.share_variance * probe**2 + _COMMON_LUCK**2
    # Beyond the host speeds that the baseline met, the share may be anything: even work that waits
    # on the GPU turns host-bound once the host is slow enough.
    unmet = max(0.0, abs(probe) - _PROBE_REACH * float(np.std([point.probe for point in old.points])))
    more, less = (_MOST_HOST_SHARE * most_share - fit.share) * unmet, fit.share * unmet
    # Equal contention on both sides does not cancel, since its effect is erratic.
    return Change(
        size=measured - fit.share * probe,
        measured=measured,
        error=math.sqrt(variance),
        freedom=fit.freedom,
        host=most_share * probe,
        excused=(more if probe > 0 else less) + max(0.0, new.delay - old.delay / 2),
        hidden=(less if probe > 0 else more) + max(0.0, old.delay - new.delay / 2),
    )


def _fit(sides: Sequence[_Side], share: float, most_share: float) -> _Fit:
    """A weighted regression of cost on probe within each side, drawn towards the expected `share`."""
    rows = [
        (weight, point.probe - side.probe, point.cost - side.cost)
        for side in sides
        for weight, point in zip(side.weights, side.points, strict=True)
    ]
    doubt = (0.15 * most_share + 0.35 * share) ** 2
    spread = math.fsum(weight * probe**2 for weight, probe, _ in rows)
    together = math.fsum(weight * probe * cost for weight, probe, cost in rows)
    fitted = min(most_share, max(0.0, (share + doubt * together) / (1 + doubt * spread)))
    # The part of one process's worth of evidence that went into the share.
    spent = doubt * spread / (1 + doubt * spread)
    freedom = _PRIOR_PROCESSES + len(rows) - len(sides) - spent
    residual = math.fsum(weight * (cost - fitted * probe) ** 2 for weight, probe, cost in rows)
    scale = (_PRIOR_PROCESSES + residual) / freedom
    return _Fit(fitted, doubt / (1 + doubt * spread / scale), scale, freedom)


def _points(metric: str, samples: Sequence[Sample], delays: Sequence[float], *, fast: bool) -> list[_Point]:
    readings = [sample.fast if fast else sample.typical for sample in samples]
    counts = [len(sample.trial_costs) for sample in samples]
    seen = [reading.jitter for reading, count in zip(readings, counts, strict=True) if count >= _TRIALS_FOR_JITTER]
    usual = median(seen) if seen else 0.0
    has_probe = all(reading.probe is not None for reading in readings)

    def point(reading: Reading, count: int, delay: float) -> _Point:
        if count >= _TRIALS_FOR_JITTER:
            jitter_squared = (count * reading.jitter**2 + _PRIOR_TRIALS * usual**2) / (count + _PRIOR_TRIALS)
        else:
            jitter_squared = max(usual, _BLIND_JITTER.get(metric, _BLIND_TIMING_JITTER)) ** 2
        variance = _LEAST_LUCK**2 + jitter_squared * ((_FAST_LUCK if fast else _TYPICAL_LUCK) ** 2 + 1 / count)
        return _Point(reading.cost, (reading.probe or 0.0) if has_probe else 0.0, variance, delay)

    return list(map(point, readings, counts, delays))


def _steadiness(sides: Sequence[Sequence[Sample]]) -> float:
    """How much the cost varies, over how much the probe does. Work that is steadier than the host owes it little."""
    costs = sum(_deviation([sample.trial_costs for sample in side]) for side in sides)
    probes = sum(_deviation([sample.trial_probes for sample in side]) for side in sides)
    return costs / probes if probes > 1e-9 else 1.0


def _deviation(groups: Sequence[Floats]) -> float:
    values = np.sort(np.concatenate(groups))
    return float(np.abs(values - values[len(values) // 2]).sum()) if values.size else 0.0


def _contention(sample: Sample) -> float:
    obstacle = contention(sample.process)
    return _CONTENTION_FACTOR * obstacle.delay if obstacle else 0.0


def _student(freedom: float, confidence: float) -> float:
    return float(stdtrit(freedom, confidence))
