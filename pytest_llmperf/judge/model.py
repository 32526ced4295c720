"""The statistical model, in logarithms: a process's cost = its side's level + share * probe + process noise.

Each process comes with a predicted variance of its noise, and the spread seen between processes corrects that.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pytest_llmperf.judge.change import Change

# The prediction weighs as much as this many processes, since five alone can understate the spread.
_PRIOR_PROCESSES = 5
# It loses that weight once the processes vary this many times more than predicted.
_PRIOR_REFUTED = 2.0
# A side's processes run back to back, so this part of their noise is shared, and no number of them averages it out.
_SHARED_NOISE = 0.15
# Without a probe, that includes every slow drift of the host.
_SHARED_NOISE_UNPROBED = 0.7
# The standard deviation of the expected share, as a part of itself and the CPU's share together.
_SHARE_DOUBT = 0.25
# The probe's own noise flattens a regression, so the share may be this many times the expected one, whatever the fit.
_SHARE_ALLOWANCE = 1.5
# Either is trusted only for this many standard deviations of the baseline's probe.
_PROBE_REACH = 3.0


@dataclass(frozen=True)
class ProcessCost:
    cost: float
    probe: float | None
    variance: float
    delay: float
    """The most that interference may have added to the cost."""
    noise_bias: float
    """What noise adds to the cost, going by the jitter."""


class WeightedMean:
    """Weighted means over the processes of the baseline or of the run. Calm, undisturbed ones count most."""

    def __init__(self, points: Sequence[ProcessCost]) -> None:
        self.points = points
        # A delay that all processes share is no reason to prefer one of them.
        least_delay = min(point.delay for point in points)
        self.weights = [1 / (point.variance + (point.delay - least_delay) ** 2) for point in points]
        self.variance = 1 / math.fsum(self.weights)
        self.cost = self._mean(point.cost for point in points)
        self.probe = self._mean(point.probe or 0.0 for point in points)
        self.probe_offsets = [(point.probe or 0.0) - self.probe for point in points]
        self.shared_noise = _SHARED_NOISE_UNPROBED if points[0].probe is None else _SHARED_NOISE
        self.noise_bias = self._mean(point.noise_bias for point in points)
        self.delay = self._mean(point.delay for point in points)
        # Where one process has nearly all the weight, the others' shared noise does not enter the mean.
        self.effective_count = 1 / self._mean(weight * self.variance for weight in self.weights)

    def _mean(self, values: Iterable[float]) -> float:
        return self.variance * math.fsum(weight * value for weight, value in zip(self.weights, values, strict=True))


@dataclass(frozen=True)
class _ProbeFit:
    share: float
    """By how much the cost follows the probe."""
    share_variance: float
    scale: float
    """The variance between processes, over the predicted one."""
    degrees_of_freedom: float

    def variance(self, of_mean: float, count: float, shared_noise: float) -> float:
        """Of a side's level. Processes that agree well are no evidence against noise that they all share."""
        return of_mean * (self.scale + max(1.0, self.scale) * shared_noise * (count - 1))


def compare(old: WeightedMean, new: WeightedMean, share: float, most_share: float) -> Change:
    """`share` is how much the cost is expected to follow the probe, and `most_share` the CPU's part of the time."""
    fit = _fit([old, new], share, most_share)
    measured, probe = new.cost - old.cost, new.probe - old.probe
    variance = sum(fit.variance(side.variance, side.effective_count, side.shared_noise) for side in (old, new))
    # Beyond the host speeds that the baseline met, the share may be anything: even work that waits
    # on the GPU turns host-bound once the host is slow enough.
    probe_variance = math.fsum(offset**2 for offset in old.probe_offsets) / len(old.points)
    unmet = max(0.0, abs(probe) - _PROBE_REACH * math.sqrt(probe_variance))
    likely_most = max(fit.share, min(most_share, _SHARE_ALLOWANCE * share))
    if_more = (likely_most - fit.share) * abs(probe)
    if_less = fit.share * unmet
    machine_may_add, machine_may_hide = (if_more, if_less) if probe > 0 else (if_less, if_more)
    # Jitter also shows noise that the probe has missed.
    noise_bias = new.noise_bias - old.noise_bias
    machine_may_add = max(machine_may_add, noise_bias - fit.share * max(0.0, probe))
    machine_may_hide = max(machine_may_hide, -noise_bias - fit.share * max(0.0, -probe))
    return Change(
        size=measured - fit.share * probe,
        measured=measured,
        error=math.sqrt(variance + fit.share_variance * probe**2),
        degrees_of_freedom=fit.degrees_of_freedom,
        host=most_share * probe,
        unmet_host=most_share * unmet,
        machine_may_add=machine_may_add + _excess_delay(new, old),
        machine_may_hide=machine_may_hide + _excess_delay(old, new),
    )


def forecast(old: WeightedMean, processes: int, share: float, most_share: float) -> Change:
    """The doubts of a comparison with so many more processes of the same kind."""
    fit = _fit([old], share, most_share)
    variance = fit.variance(old.variance, old.effective_count, old.shared_noise)
    variance += fit.variance(old.variance * len(old.points) / processes, processes, old.shared_noise)
    delay = _excess_delay(old, old)
    return Change(0.0, 0.0, math.sqrt(variance), fit.degrees_of_freedom, machine_may_add=delay, machine_may_hide=delay)


def _excess_delay(side: WeightedMean, other: WeightedMean) -> float:
    """Contention on the other side cancels at most half, since its effect is erratic."""
    return max(side.delay - other.delay, side.delay / 2)


def _fit(sides: Sequence[WeightedMean], share: float, most_share: float) -> _ProbeFit:
    """A weighted regression of cost on probe within each side, drawn towards the expected `share`."""
    rows = [
        (weight, offset, point.cost - side.cost)
        for side in sides
        for weight, offset, point in zip(side.weights, side.probe_offsets, side.points, strict=True)
    ]
    doubt = (_SHARE_DOUBT * (most_share + share)) ** 2
    evidence = doubt * math.fsum(weight * probe**2 for weight, probe, _ in rows)
    pull = doubt * math.fsum(weight * probe * cost for weight, probe, cost in rows)
    fitted = min(most_share, max(0.0, (share + pull) / (1 + evidence)))
    # Each side's level takes a degree of freedom, and the share takes as much of one as it owes to the data.
    seen = len(rows) - len(sides) - evidence / (1 + evidence)
    residual = math.fsum(weight * (cost - fitted * probe) ** 2 for weight, probe, cost in rows)
    prior = _PRIOR_PROCESSES / max(1.0, residual / seen / _PRIOR_REFUTED) if seen > 1 else _PRIOR_PROCESSES
    scale = (prior + residual) / (prior + seen)
    return _ProbeFit(fitted, doubt / (1 + evidence / scale), scale, prior + seen)
