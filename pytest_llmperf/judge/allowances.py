"""What the machine may have added to a change, or hidden, where the sides met different moments of it."""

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

# Slow periods come and go at up to twice the probe's time. Beyond that it is another class of host.
_OTHER_HOST = math.log(2)
# The old side has met the host speeds within this many standard deviations of its workers' probes.
_PROBE_REACH = 3
# On a machine that changed speed, the time can follow the probe up to this power. A server's doubled for 25% more.
_STEEPEST = 4
# Other guests of a host take its cache and memory bandwidth for minutes at a time, and the probe misses that. Allowing
# this much, 18 minutes of unchanged code on a shared Xeon raise an alarm in under 1% of checks, and in 12% without.
_MOST_DRIFT = 0.13
# A moment's variation says little of the drift's size, so a little of it earns the whole allowance.
_DRIFT_PER_SPREAD = 5
# No host is blamed for more in time that no counter explains, so that a tenfold slowdown stays red on any.
MOST_UNEXPLAINED = math.log(6)
# How far a cost follows the probe is known only to within this share.
_PROBE_DOUBT = 0.5
# The probe's own noise hides a part of the host's change.
_PROBE_POWER = 1.5


@dataclass(frozen=True)
class Allowance:
    reason: str | None
    adds: float = 0.0
    hides: float = 0.0
    holds_up_a_pass: bool = True
    """Otherwise what it hides only casts doubt on a gain."""
    lasting: bool = False
    """More workers would meet it too."""


def of_the_host(sides: Sides) -> Iterator[Allowance]:
    """Those that are the same for every metric."""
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
        # That time may as well be sleep, so it holds up no pass.
        yield Allowance("machine_slower", adds=unexplained_delay(new, old, new_is_first=True))
        yield Allowance("machine_faster", hides=unexplained_delay(old, new, new_is_first=False), holds_up_a_pass=False)


def of_the_probe(reading: Reading) -> Allowance:
    left, doubt = 0.0 if reading.less_host else reading.host, _PROBE_DOUBT * abs(reading.host)
    return Allowance(None, adds=max(0.0, doubt + left), hides=max(0.0, doubt - left))


def of_drift(table: Costs, sides: Sides) -> Iterator[Allowance]:
    """For work on a CPU whose trials vary more than the probe does."""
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
    # Counters that missed a child process in the baseline show in the run that it is work.
    new, old = (side, other) if new_is_first else (other, side)
    unseen = max(0.0, work_share(new, if_unknown=1.0) - cpu_share(old))
    of_work = math.log1p(unseen * math.expm1(min(busier + _PROBE_POWER * slower, MOST_UNEXPLAINED)))
    # Threads that seem to want a core for less of the time than they did may have waited uncounted.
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
