"""From an estimated change to one timing's verdict."""

import math
from dataclasses import dataclass

from pytest_llmperf.records.verdicts import Verdict
from pytest_llmperf.verdict.change import SURE, Change, share

# A suspect gets this many processes.
FULL_RUN = 3
# A change of the host's speed that is worth naming as the cause of a doubt.
NOTABLE_HOST = 0.10

# Confidence that a real change is also beyond the tolerance. At `SURE`, a 10% slowdown would seldom fail a 5% gate.
_LIKELY = 0.75
# Confidence that the time itself changed, whatever the probe says.
_MEASURED = 0.975
# Confidence that a pass does not overlook a slowdown of more than tolerance and slack.
_CLEAR = 0.95
# That slack, by the number of processes in the run. It is small while another process is still to be had.
_SLACK = {1: 0.05, 2: 0.07}
_FULL_SLACK = 0.16
# Likewise, how far beyond the tolerance the whole interval must lie. A lone process can have drawn
# a slow mode that none of the baseline's did.
_EXCESS = {1: 0.15, 2: 0.0}
# A host that is faster by this much, beyond the gate, could hide a real slowdown whatever the estimate says.
_FLATTERING_HOST = 0.4
# A change under this size and within the error passes any gate. Else unchanged code would seldom pass 0%.
LEAST_GATE = 0.025


@dataclass(frozen=True)
class Gate:
    """Tolerance and floor together, as logarithms of the ratios that a change must pass."""

    tolerance: float
    worse: float
    better: float

    @classmethod
    def around(cls, cost: float, tolerance: float, floor: float) -> "Gate":
        allowed = math.log1p(tolerance)
        return cls(
            tolerance=allowed,
            worse=max(allowed, math.log1p(floor / cost)),
            better=max(allowed, -math.log1p(-floor / cost)) if floor < cost else math.inf,
        )


def decide(change: Change, gate: Gate, processes: int) -> tuple[Verdict, str]:
    """The verdict and its reason code, for a run of so many processes."""
    if _stands_out(change, gate.worse):
        return ("regressed", "slower") if _confirmed(change, gate.worse, processes) else ("inconclusive", "unconfirmed")
    gain = change.reversed()
    if _stands_out(gain, gate.better) and _confirmed(gain, gate.better, processes):
        return "improved", "faster"
    within = change.size <= max(gate.worse, min(change.margin(_CLEAR), LEAST_GATE))
    slack = max(_SLACK.get(processes, _FULL_SLACK), gate.tolerance)
    is_flattered = change.host < -_FLATTERING_HOST - gate.worse
    if within and change.high(_CLEAR) <= gate.worse + slack and not is_flattered:
        return "pass", "within_tolerance"
    if abs(change.host) > max(NOTABLE_HOST, change.error):
        return "inconclusive", "machine_slower" if change.host > 0 else "machine_faster"
    is_precise = change.margin(_CLEAR) + change.machine_may_add + change.machine_may_hide <= _SLACK[1]
    return "inconclusive", "near_tolerance" if is_precise else "too_noisy"


def detectable(change: Change, gate: Gate) -> float:
    """The smallest slowdown, as a share, that would have stood out from noise and tolerance."""
    return share(_least_shown(change, gate.worse))


def _stands_out(change: Change, limit: float) -> bool:
    """The probe can only clear: no test fails for a time that did not itself change."""
    return change.size > _least_shown(change, limit) and change.measured > max(limit, change.margin(_MEASURED))


def _least_shown(change: Change, limit: float) -> float:
    return max(change.margin(SURE), limit + change.margin(_LIKELY)) + change.machine_may_add


def _confirmed(change: Change, limit: float, processes: int) -> bool:
    return processes >= FULL_RUN or change.low(SURE) > limit + _EXCESS[processes]
