"""The threshold for a change. Throughout the rule, a change is the logarithm of the new cost over the old."""

import math
from dataclasses import dataclass

from pytest_llmperf.records.metrics import METRICS

ONE_MICROSECOND = 1e-6
# A pass rules out a slowdown this far beyond the gate: 12.6% at a tolerance of 5%.
_SLACK = 0.07


@dataclass(frozen=True)
class Gate:
    """A metric's tolerance and floor, as thresholds for a change."""

    worse: float
    """A regression must exceed this."""
    better: float
    """An improvement must exceed this."""
    slack: float
    """How far beyond `worse` the upper confidence bound of a pass may lie."""

    @classmethod
    def around(cls, name: str, cost: float, tolerance: float) -> "Gate":
        allowed, floor = math.log1p(tolerance), METRICS[name].floor
        return cls(
            worse=max(allowed, math.log1p(floor / cost)),
            better=max(allowed, -math.log1p(-floor / cost)) if floor < cost else math.inf,
            # A metric with a wide default tolerance is noisy, so its slack is as wide.
            slack=_SLACK if METRICS[name].takes_bare_tolerance else max(_SLACK, allowed),
        )


def share(change: float) -> float:
    """A change as people read it: +0.1 is 10% more."""
    return math.expm1(min(change, 200.0))  # More would not fit in a file.
