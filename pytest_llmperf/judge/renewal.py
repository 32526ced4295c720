"""Whether an update may replace a noisy baseline, and what loss the new baseline must carry."""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from pytest_llmperf.judge.counts import is_counted
from pytest_llmperf.judge.estimate import timings
from pytest_llmperf.judge.gate import share
from pytest_llmperf.judge.machine_state import worst_interference
from pytest_llmperf.judge.rule import threshold
from pytest_llmperf.judge.sides import Sides
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.metrics import METRICS, Tolerances, gates
from pytest_llmperf.records.verdicts import Outcome

# Recordings on one calm host differ by less than this factor in the smallest slowdown that they can detect. They must
# not keep replacing each other.
_STEADIER = 1.75


def is_steadier(recording: Measurement, baseline: Measurement, tolerances: Tolerances) -> bool:
    """Whether the recording can detect clearly smaller slowdowns, or is free of what disturbed the baseline.

    It must not be clearly worse in any metric.
    """
    new, old = (_reach(each, tolerances) for each in (recording, baseline))
    gains = [old[name] / new[name] for name in new.keys() & old.keys()]
    disturbed, was_disturbed = (worst_interference(each.processes).keys() for each in (recording, baseline))
    if len(recording.processes) < len(baseline.processes) or disturbed - was_disturbed or not gains:
        return False
    is_calmer = bool(was_disturbed) and not disturbed
    return min(gains) > 1 / _STEADIER and (max(gains) > _STEADIER or is_calmer)


def loss_to_carry(outcome: Outcome, carried: Mapping[str, float], *, unchanged: bool) -> dict[str, float] | None:
    """The `carried` of the recording that replaces a baseline. `None` if replacing it could hide a slowdown.

    A noisy baseline flatters any run, so only pairs, or `unchanged` code and packages, can clear a doubt.
    """
    changes = {name: metric for name, metric in outcome.metrics.items() if metric.change is not None}
    if unchanged and outcome.verdict in ("pass", "improved", "inconclusive"):
        # The same code has lost nothing. If it still looks slower, a driver or a model file may be the cause.
        looks_slower = any(
            (metric.change or 0) > (metric.tolerance or 0) and metric.verdict != "pass" for metric in changes.values()
        )
        return None if looks_slower else dict(carried)
    if outcome.verdict not in ("pass", "improved"):
        return None
    # A change includes what was carried. Only pairs can show that some of that has been won back.
    factors = {name: 1 + (metric.change or 0) for name, metric in changes.items()}
    for name, factor in carried.items():
        if not outcome.paired or name not in factors:
            factors[name] = max(factor, factors.get(name, 1.0))
    return {name: round(factor, 4) for name, factor in factors.items() if factor > 1}


def _reach(measurement: Measurement, tolerances: Tolerances) -> dict[str, float]:
    """The logarithm of the smallest slowdown that it could detect, without the drift that any recording has."""
    anywhere = replace(measurement, machine=None, setup=None)
    return {name: math.log1p(size) for name, size in smallest_shown(anywhere, tolerances).items()}


def smallest_shown(measurement: Measurement, tolerances: Tolerances) -> dict[str, float]:
    """For each gated timing, the smallest slowdown that this baseline could detect in a run as noisy as itself."""
    sides = Sides(measurement, measurement, paired=False)
    return {
        name: share(threshold(timing.best, timing.gate.worse))
        for name, tolerance in gates(measurement, tolerances).items()
        if measurement.kind not in METRICS[name].ungated_in and not is_counted(name)
        if (timing := next(timings(name, sides, tolerance), None))
    }
