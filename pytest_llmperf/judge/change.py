"""An estimated change of cost, with its doubts. All figures are logarithms of ratios."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

# One-sided confidence that a change is real. It is strict because each test is looked at several times.
SURE = 0.995

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(32)
_CLOSE_ENOUGH = 1e-6


@dataclass(frozen=True)
class Change:
    """A run's cost against the baseline's."""

    size: float
    """The best estimate, with the host's part taken out."""
    measured: float
    """With the host's part left in."""
    error: float
    degrees_of_freedom: float
    host: float = 0.0
    """What the probe's change would amount to if all CPU time followed it."""
    unmet_host: float = 0.0
    """How far that lies beyond the host speeds that the baseline met."""
    machine_may_add: float = 0.0
    """How much of `size` may yet be the machine's doing."""
    machine_may_hide: float = 0.0
    """How much more the machine may be hiding."""
    unseen_may_add: float = 0.0
    """What it may have added in time that no counter explains. That may as well be sleep, so it holds up no pass."""
    unseen_may_hide: float = 0.0
    """Likewise, to the baseline."""

    def margin(self, confidence: float) -> float:
        return student_quantile(confidence, self.degrees_of_freedom) * self.error

    def low(self, confidence: float) -> float:
        return self.size - self.margin(confidence) - self.machine_may_add

    def high(self, confidence: float) -> float:
        return self.size + self.margin(confidence) + self.machine_may_hide

    @property
    def width(self) -> float:
        return 2 * self.margin(SURE) + self.machine_may_add + self.machine_may_hide

    def times(self, factor: float) -> "Change":
        return replace(self, size=self.size + math.log(factor), measured=self.measured + math.log(factor))

    def allowing(self, drift: float) -> "Change":
        add = max(self.machine_may_add, self.unseen_may_add, drift)
        hide = max(self.machine_may_hide, self.unseen_may_hide, drift)
        return replace(self, machine_may_add=add, machine_may_hide=hide)

    def reversed(self) -> "Change":
        """The baseline's cost against the run's."""
        swapped = replace(self, machine_may_add=self.machine_may_hide, machine_may_hide=self.machine_may_add)
        return replace(swapped, size=-self.size, measured=-self.measured, host=-self.host)


@lru_cache(maxsize=64)
def student_quantile(confidence: float, degrees_of_freedom: float) -> float:
    """Student's t, by Newton's method on the area under its density, over asinh(t) so that the tail is short.

    Importing scipy for this one figure would hold up every measuring process.
    """
    power = (degrees_of_freedom + 1) / 2
    peak = math.exp(math.lgamma(power) - math.lgamma(power - 0.5)) / math.sqrt(math.pi * degrees_of_freedom)

    def density(at: ArrayLike) -> NDArray[np.float64]:
        return np.asarray(peak * np.cosh(at) * (1 + np.sinh(at) ** 2 / degrees_of_freedom) ** -power)

    at, step = math.asinh(NormalDist().inv_cdf(confidence)), math.inf
    while abs(step) > _CLOSE_ENOUGH:
        area = at / 2 * _WEIGHTS @ density(at / 2 * (_NODES + 1))
        step = float((confidence - 0.5 - area) / density(at))
        at += step
    return math.sinh(at)


def share(logarithm: float) -> float:
    """A change as people read it: +0.1 is 10% more."""
    return math.expm1(min(logarithm, 200.0))  # More would not fit in a file.
