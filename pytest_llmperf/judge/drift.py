"""The slow drift of work on a CPU, when other guests of the host take its cache and memory bandwidth.

It outlasts a run, so more processes do not average it out, and the probe, which fits in a core's own cache, misses it.
"""

import math
from collections.abc import Sequence

from pytest_llmperf.judge.interference import work_share
from pytest_llmperf.judge.readings import ProcessReading, deviation
from pytest_llmperf.records.measurement import Measurement

# The logarithm of the drift that is allowed for, on top of the error. With it, 18 minutes of unchanged code on a
# shared Xeon raise an alarm in under 1% of checks, and in 12% without.
_MOST = 0.13
# A moment's variation says little of the drift's size, so a little of it earns the whole allowance.
_FOR_EACH_UNIT_OF_VARIATION = 5


def can_drift(measurement: Measurement) -> bool:
    """Whether the work is known to run on the CPU."""
    if measurement.setup and measurement.setup.gpu_share is not None:
        return not measurement.setup.gpu_share
    return measurement.machine is not None and not measurement.machine.gpu


def allowance(*sides: Sequence[ProcessReading]) -> float:
    """As a logarithm, for the first side's work. It is none where the trials vary no more than the probe does."""
    most = _MOST * work_share([each.process for each in sides[0]], if_unknown=0.0)
    return min(most, _FOR_EACH_UNIT_OF_VARIATION * max(map(_beyond_the_probe, sides)))


def _beyond_the_probe(side: Sequence[ProcessReading]) -> float:
    cost = deviation([each.readings["typical"].trial_costs for each in side])
    probe = deviation([each.trial_probes for each in side])
    return math.sqrt(max(0.0, cost**2 - probe**2))
