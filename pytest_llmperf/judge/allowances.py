"""How much of a change the machine may have caused or hidden, when the two sides did not run at the same time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from pytest_llmperf.judge.costs import Costs
from pytest_llmperf.judge.interference import cpu_share, crowding, work_share
from pytest_llmperf.judge.machine_state import NOTABLE_HOST
from pytest_llmperf.judge.readings import Reading
from pytest_llmperf.judge.sides import Sides
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.samples import Process, probe_ms

# One host's slow periods can double the probe's time. A larger change means another class of host.
_OTHER_HOST = math.log(2)
# A probe within this many standard deviations of the old workers' probes is a speed that the old side met too.
_PROBE_REACH = 3
# When a host changes speed, a time can grow as the probe's ratio to this power. One server's time doubled while the
# probe grew by 25%.
_STEEPEST = 4
# Other guests of a host take its cache and memory bandwidth for minutes at a time, and the probe misses that. Allowing
# this much, 18 minutes of unchanged code on a shared Xeon raise an alarm in under 1% of checks, and in 12% without.
_MOST_DRIFT = 0.13
# A short run understates slow drift, so the allowance is this many times the spread of its trials.
_DRIFT_PER_SPREAD = 5
# The most that a busy host may explain in time that no counter covers. A tenfold slowdown then fails on any host.
MOST_UNEXPLAINED = math.log(6)
# The correction for the host's speed may be wrong by this share of itself.
_PROBE_DOUBT = 0.5
# The probe is noisy and understates a change of the host, so its ratio is raised to this power.
_PROBE_POWER = 1.5


@dataclass(frozen=True)
class Allowance:
    reason: str | None
    """The reason code of an inconclusive verdict that this allowance causes."""
    adds: float = 0.0
    """How much of the change may be the machine's."""
    hides: float = 0.0
    """How large a slowdown the machine may have hidden."""
    holds_up_a_pass: bool = True
    """Whether `hides` can prevent a pass. If not, it can only prevent `improved`."""
    lasting: bool = False
    """More workers would meet the same condition, so they cannot settle the verdict."""


def of_the_host(sides: Sides) -> Iterator[Allowance]:
    """The allowances for a host that is faster, slower or busier than it was. They apply to every metric."""
    old, new = sides.old.processes, sides.new.processes
    if sides.in_turns:
        return
    if (was := probe_ms(old)) and (now := probe_ms(new)):
        met, on_cpu = [math.log(each) for process in old if (each := probe_ms([process]))], sides.on_cpu
        host = on_cpu * math.log(now / was)
        beyond = abs(host) - on_cpu * _PROBE_REACH * float(np.std(met))
        is_other = beyond > NOTABLE_HOST or abs(host) > _OTHER_HOST
        if is_other or (abs(host) > NOTABLE_HOST and _can_drift(sides)):
            reason, most = "machine_slower" if host > 0 else "machine_faster", _STEEPEST * abs(host)
            # A host of the same class that got faster slows nothing, so only the probe's correction is in doubt.
            adds = -host if -_OTHER_HOST < host < 0 else most
            yield Allowance(reason, adds, most, is_other and host < 0, lasting=abs(host) >= _OTHER_HOST)
    if not sides.paired:
        # The unexplained time may just be sleep, so it never prevents a pass.
        yield Allowance("machine_slower", adds=unexplained_delay(new, old, new_is_first=True))
        yield Allowance("machine_faster", hides=unexplained_delay(old, new, new_is_first=False), holds_up_a_pass=False)


def of_the_probe(reading: Reading) -> Allowance:
    """For the host's change of speed that is still in a reading, and for the error of that correction."""
    left, doubt = 0.0 if reading.less_host else reading.host, _PROBE_DOUBT * abs(reading.host)
    return Allowance(None, adds=max(0.0, doubt + left), hides=max(0.0, doubt - left))


def of_drift(table: Costs, sides: Sides) -> Iterator[Allowance]:
    """For slow drift that the probe misses. It applies to work on a CPU whose trials vary more than the probe does."""
    if _can_drift(sides):
        spread = math.sqrt(max(0.0, table.spread(table.readings[0].costs) ** 2 - table.spread(table.probe) ** 2))
        for side in (sides.old, sides.new):
            drift = min(_MOST_DRIFT * work_share(side.processes, if_unknown=0.0), _DRIFT_PER_SPREAD * spread)
            yield Allowance("host_drifts", drift, drift, holds_up_a_pass=side is sides.old and not sides.unchanged)


def unexplained_delay(side: Sequence[Process], other: Sequence[Process], *, new_is_first: bool) -> float:
    """What a busier or slower host may have added to `side`, in time that may be sleep or work that we cannot see."""
    busier = max(0.0, fmean(map(crowding, side)) - fmean(map(crowding, other)))
    own_ms, other_ms = probe_ms(side), probe_ms(other)
    slower = max(0.0, math.log(own_ms / other_ms)) if own_ms and other_ms else 0.0
    if busier + slower <= NOTABLE_HOST:
        return 0.0
    # If the baseline's counters missed a child process, the new run's counters show that the time was work.
    new, old = (side, other) if new_is_first else (other, side)
    unseen = max(0.0, work_share(new, if_unknown=1.0) - cpu_share(old))
    of_work = math.log1p(unseen * math.expm1(min(busier + _PROBE_POWER * slower, MOST_UNEXPLAINED)))
    # If fewer threads seem active than on the other side, some may have waited for a core without being counted.
    own_width, other_width = _width(side), _width(other)
    return max(of_work, min(busier, math.log(other_width / own_width)) if own_width and other_width else 0.0)


def _width(side: Sequence[Process]) -> float:
    """How many threads ran or waited for a core, on average."""
    trials = [trial for process in side for trial in process.trials if trial.cpu_us is not None]
    wanted_us = sum((trial.cpu_us or 0) + (trial.queued_us or 0) for trial in trials)
    return wanted_us / max(1, sum(trial.whole_us for trial in trials))


def _can_drift(sides: Sides) -> bool:
    return not sides.paired and _is_on_the_cpu(sides.old)


def _is_on_the_cpu(measurement: Measurement) -> bool:
    if measurement.setup and measurement.setup.gpu_share is not None:
        return not measurement.setup.gpu_share
    return measurement.machine is not None and not measurement.machine.gpu
