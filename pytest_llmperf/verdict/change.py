"""An estimated change of cost, with its doubts. All figures are logarithms of ratios."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from statistics import NormalDist

# One-sided confidence that a change is real. It is strict because each test is looked at several times.
SURE = 0.995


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
    """Student's t. It is exact for one and two degrees of freedom, and from three on a series that is within 2%.

    Importing scipy for this one figure would hold up every measuring process.
    """
    if degrees_of_freedom == 1:
        return math.tan(math.pi * (confidence - 0.5))
    if degrees_of_freedom == 2:
        return (2 * confidence - 1) / math.sqrt(2 * confidence * (1 - confidence))
    z = NormalDist().inv_cdf(confidence)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return sum(term / degrees_of_freedom**order for order, term in enumerate(terms))


def share(logarithm: float) -> float:
    """A change as people read it: +0.1 is 10% more."""
    return math.expm1(min(logarithm, 200.0))  # More would not fit in a file.
