"""Time that no counter explains. It may be sleep, or work that we cannot see, which a worse host slows down."""

import math
from collections.abc import Sequence
from statistics import fmean

from pytest_llmperf.judge.decision import NOTABLE_HOST
from pytest_llmperf.judge.interference import cpu_share, work_share
from pytest_llmperf.records.samples import Health, Process, probe_ms

# No host is blamed for more, so that a tenfold slowdown stays red on any.
MOST_DELAY = math.log(6)
# While tasks wait for a core, work is taken to lose this share of its time.
_LOST_IN_A_CROWD = 0.8
# The probe's own noise hides a part of the host's change.
_PROBE_POWER = 1.5


def delays(baseline: Sequence[Process], run: Sequence[Process]) -> tuple[float, float]:
    """As logarithms, what the host may have added unseen to the run, and what to the baseline."""
    # Counters that missed a child process in the baseline show in the run that it is work.
    unseen = max(0.0, work_share(run, if_unknown=1.0) - cpu_share(baseline))
    return _delay(run, baseline, unseen), _delay(baseline, run, unseen)


def _delay(side: Sequence[Process], other: Sequence[Process], unseen: float) -> float:
    busier = max(0.0, _crowding(side) - _crowding(other))
    own_ms, other_ms = probe_ms(side), probe_ms(other)
    slower = max(0.0, math.log(own_ms / other_ms)) if own_ms and other_ms else 0.0
    if busier + slower <= NOTABLE_HOST:
        return 0.0
    of_unseen_work = math.log1p(unseen * math.expm1(min(busier + _PROBE_POWER * slower, MOST_DELAY)))
    # Threads that seem to want a core for less of the time than they did may have waited uncounted.
    own_width, other_width = _width(side), _width(other)
    of_unseen_waits = min(busier, math.log(other_width / own_width)) if own_width and other_width else 0.0
    return max(of_unseen_work, of_unseen_waits)


def _crowding(side: Sequence[Process]) -> float:
    """The logarithm of the factor by which other programs and guests may have slowed work on the CPU."""
    return fmean(-math.log1p(-_LOST_IN_A_CROWD * _crowded_share(each.health or Health())) for each in side)


def _crowded_share(health: Health) -> float:
    others, cores = health.other_cores or 0.0, health.cores or 1
    # Without other programs, our own threads made the pressure.
    pressure = max(0.0, others + 1 - cores) if health.cpu_pressure is None else min(health.cpu_pressure, others)
    return min(1.0, pressure + (health.stolen_cores or 0.0) / cores)


def _width(side: Sequence[Process]) -> float:
    """How many threads ran or waited for a core, on average."""
    trials = [trial for process in side for trial in process.trials if trial.cpu_us is not None]
    wanted_us = sum((trial.cpu_us or 0) + (trial.queued_us or 0) for trial in trials)
    return wanted_us / max(1, sum(trial.whole_us for trial in trials))
