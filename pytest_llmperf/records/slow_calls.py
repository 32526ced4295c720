"""The whole times of a process's trials, less what the machine explains."""

import math
from collections.abc import Sequence
from statistics import fmean

from pytest_llmperf.records.samples import Process

_FEWEST_TRIALS = 3
# Being descheduled costs more than the wait itself: caches go cold, and threads wait for each other.
_QUEUE_FACTOR = 3
# The time of host-bound work can follow the probe up to this power.
_STEEPEST = 3


def unexplained_s(process: Process) -> list[float]:
    """In order. A trial that was slower than usual is brought back by as much as the machine may have added."""
    trials = process.trials
    usual_us = usual([trial.whole_us for trial in trials])
    usual_queued = usual([trial.queued_us or 0 for trial in trials])
    probes = [trial.probe_us or 1 for trial in trials]
    calm_probe = usual(probes)
    times = []
    for place, trial in enumerate(trials):
        queued_us = _QUEUE_FACTOR * max(0, (trial.queued_us or 0) - usual_queued)
        # A probe follows each trial, so two stand beside it.
        host = max(1.0, max(probes[max(place - 1, 0) : place + 1]) / calm_probe) ** _STEEPEST
        on_cpu_us = trial.whole_us if trial.cpu_us is None else min(trial.cpu_us, trial.whole_us)
        own_us = trial.whole_us - queued_us - on_cpu_us * (1 - 1 / host)
        times.append(max(own_us, min(usual_us, trial.whole_us)) / 1e6)
    return times


def slowest_quarter_s(processes: Sequence[Process]) -> float | None:
    times = [time for process in processes for time in unexplained_s(process)]
    return slowest_quarter(times) if len(times) >= _FEWEST_TRIALS else None


def slowest_quarter(times: Sequence[float]) -> float:
    return fmean(sorted(times)[-math.ceil(len(times) / 4) :])


def usual(times: Sequence[float]) -> float:
    """The lower quartile, since up to half of the calls may be slow."""
    return sorted(times)[len(times) // 4]
