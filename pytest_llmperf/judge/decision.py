"""From an estimated change to one timing's verdict."""

import math
from dataclasses import dataclass

from pytest_llmperf.judge.change import SURE, Change, share
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.verdicts import Verdict

# A suspect gets this many processes.
FULL_RUN = 3
# A change of the host's speed that is worth naming as the cause of a doubt.
NOTABLE_HOST = 0.10

# Confidence that a real change is also beyond the tolerance. At `SURE`, a 10% slowdown would seldom fail a 5% gate.
_LIKELY = 0.75
# Confidence that a pass does not overlook a slowdown of more than tolerance and slack.
_CLEAR = 0.95
# That slack, by the number of processes in the run. It is small while another process is still to be had.
_SLACK = {1: 0.05, 2: 0.07}
_FULL_SLACK = 0.16
# Where code or packages changed, a pass also rules out the tolerance plus this much, drift included.
_POINTS = 0.10
# Likewise, how far beyond the tolerance the whole interval must lie. A lone process can have drawn
# a slow mode that none of the baseline's did.
_EXCESS = {1: 0.13, 2: 0.0}
# Slow spells come and go at up to twice the probe's time. Beyond that it is another class of host.
OTHER_HOST = math.log(2)
# On a machine that changed speed, the time can follow the probe up to this power. A server's doubled for 25% more.
_STEEPEST = 4
# A change under this size and within the error passes any gate. Else unchanged code would seldom pass 0%.
LEAST_GATE = 0.025


@dataclass(frozen=True)
class Gate:
    """Tolerance and floor together, as logarithms of the ratios that a change must pass."""

    worse: float
    better: float
    least_slack: float
    """A coarse metric has a wide tolerance because it is noisy, and a pass may overlook as much again."""

    @classmethod
    def around(cls, name: str, cost: float, tolerance: float) -> "Gate":
        allowed, floor = math.log1p(tolerance), METRICS[name].floor
        return cls(
            worse=max(allowed, math.log1p(floor / cost)),
            better=max(allowed, -math.log1p(-floor / cost)) if floor < cost else math.inf,
            least_slack=0.0 if METRICS[name].takes_bare_tolerance else allowed,
        )


def with_machine(change: Change, drift: float | None) -> Change:
    """With all that the machine may have added or hidden. `drift` is `None` for work that does not run on the CPU."""
    has_moved = not _is_same_host(change) or (drift is not None and abs(change.host) > NOTABLE_HOST)
    return change.allowing(max(drift or 0.0, _STEEPEST * abs(change.host) if has_moved else 0.0))


def decide(change: Change, gate: Gate, processes: int, drift: float | None, *, unchanged: bool) -> tuple[Verdict, str]:
    """The verdict and its reason code, for a run of so many processes."""
    loss = with_machine(change, drift)
    if _stands_out(loss, gate.worse):
        return ("regressed", "slower") if _confirmed(loss, gate.worse, processes) else ("inconclusive", "unconfirmed")
    gain = loss.reversed()
    if _stands_out(gain, gate.better) and _confirmed(gain, gate.better, processes):
        return "improved", "faster"
    if _is_fine(change, gate, processes):
        limit = gate.worse + max(math.log1p(_POINTS / math.exp(gate.worse)), gate.least_slack)
        # A run that looks faster may show only that the baseline met a slow moment, so that earns no credit.
        drifted = max(change.size, 0.0) + change.margin(_CLEAR) + drift if drift else -math.inf
        if unchanged or max(change.high(_CLEAR), drifted) <= limit:
            return "pass", "within_tolerance"
        if change.high(_CLEAR) <= limit:
            return "inconclusive", "host_drifts"
    if abs(change.host) > NOTABLE_HOST and (abs(change.host) > change.error or _stands_out(change, gate.worse)):
        return "inconclusive", "machine_slower" if change.host > 0 else "machine_faster"
    if _stands_out(change, gate.worse):
        return "inconclusive", "host_drifts"
    is_precise = change.margin(_CLEAR) + change.machine_may_add + change.machine_may_hide <= _SLACK[1]
    return "inconclusive", "near_tolerance" if is_precise else "too_noisy"


def detectable(change: Change, gate: Gate) -> float:
    """The smallest slowdown, as a share, that would have stood out from noise and tolerance."""
    return share(_least_shown(change, gate.worse))


def _is_same_host(change: Change) -> bool:
    return change.unmet_host <= NOTABLE_HOST and abs(change.host) <= OTHER_HOST


def _is_fine(change: Change, gate: Gate, processes: int) -> bool:
    # A slower host cannot hide a slowdown of the time itself.
    is_fair = _is_same_host(change) or (change.host > 0 and change.measured <= gate.worse)
    is_within = change.size <= max(gate.worse, min(change.margin(_CLEAR), LEAST_GATE))
    slack = max(_SLACK.get(processes, _FULL_SLACK), gate.least_slack)
    return is_fair and is_within and change.high(_CLEAR) <= gate.worse + slack


def _stands_out(change: Change, limit: float) -> bool:
    """The probe can only clear: no test fails for a time that did not itself change."""
    return change.size > _least_shown(change, limit) and change.measured > limit


def _least_shown(change: Change, limit: float) -> float:
    return max(change.margin(SURE), limit + change.margin(_LIKELY)) + change.machine_may_add


def _confirmed(change: Change, limit: float, processes: int) -> bool:
    return processes >= FULL_RUN or change.low(SURE) > limit + _EXCESS[processes]
