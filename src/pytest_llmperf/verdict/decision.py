"""From an estimated change to one metric's verdict."""

import math
from dataclasses import dataclass

from pytest_llmperf.records.verdicts import Verdict
from pytest_llmperf.verdict.estimate import Change

# One-sided confidence that a change is real. It is strict because each test is looked at several times.
SURE = 0.995
# That a real change is also beyond the tolerance. At `SURE`, a 10% slowdown would seldom fail a 5% gate.
_LIKELY = 0.8
# That a pass is not overlooking a slowdown of more than tolerance and slack.
_CLEAR = 0.95
# That slack, for a run of one, two and more processes: it is small while another process is still to be had.
_SLACK = (0.05, 0.07, 0.15)
# A process can draw a slow mode that none of the baseline's did, so alone it must be this far beyond the tolerance.
_LONE_EXCESS = 0.10
# A change of the host's speed that is worth naming as the cause of a doubt.
NOTABLE_HOST = 0.10


@dataclass(frozen=True)
class Gate:
    """Tolerance and floor together, as logarithms of the ratios that a change must pass."""

    tolerance: float
    worse: float
    better: float

    @classmethod
    def around(cls, cost: float, tolerance: float, floor: float) -> "Gate":
        share = math.log1p(tolerance)
        return cls(
            tolerance=share,
            worse=max(share, math.log1p(floor / cost)),
            better=max(share, -math.log1p(-floor / cost)) if floor < cost else math.inf,
        )


def decide(change: Change, gate: Gate, processes: int) -> tuple[Verdict, str]:
    """The verdict on a timing and its reason code, for a run of so many processes."""
    # The probe can only excuse: a test never fails, or improves, for a time that did not itself change.
    if change.size > _least_shown(change, gate) and change.measured > gate.worse:
        if processes > 1 or change.low(SURE) > gate.worse + _LONE_EXCESS:
            return "regressed", "slower"
        return "inconclusive", "unconfirmed"
    if change.high(SURE) < 0 and max(change.high(_LIKELY), change.measured) < -gate.better:
        if processes > 1 or change.high(SURE) < -gate.better - _LONE_EXCESS:
            return "improved", "faster"
    slack = max(_SLACK[min(processes, len(_SLACK)) - 1], gate.tolerance)
    # A gate narrower than the calmest machine's error would leave unchanged code in doubt for ever.
    within = change.size <= max(gate.worse, min(change.margin(_CLEAR), _SLACK[0] / 2))
    if within and change.high(_CLEAR) <= gate.worse + slack:
        return "pass", "within_tolerance"
    if abs(change.host) > max(NOTABLE_HOST, change.error):
        return "inconclusive", "machine_slower" if change.host > 0 else "machine_faster"
    return "inconclusive", "near_tolerance" if change.margin(_CLEAR) + change.hidden <= _SLACK[0] else "too_noisy"


def detectable(change: Change, gate: Gate) -> float:
    """The smallest slowdown, as a share, that would have stood out from noise and tolerance."""
    return share(_least_shown(change, gate))


def share(logarithm: float) -> float:
    """A change as people read it: +0.1 is 10% more."""
    return math.expm1(min(logarithm, 700.0))  # More would overflow.


def _least_shown(change: Change, gate: Gate) -> float:
    return max(change.margin(SURE), gate.worse + change.margin(_LIKELY)) + change.excused
