"""The whole times of a process's trials, less what the machine explains."""

import math
from collections.abc import Sequence
from statistics import fmean

from pytest_llmperf.records.samples import Process

_FEWEST_TRIALS = 3
_AS_USUAL = 1.25
# Being descheduled costs more than the wait itself: caches go cold, and threads wait for each other.
_QUEUE_POWER = 2
# The time of host-bound work can follow the probe up to this power.
_PROBE_POWER = 3


def unexplained_s(process: Process) -> list[float]:
    """Each trial's time. A slow one is reduced by as much as the machine was worse than during the usual trials."""
    trials = process.trials
    times = [trial.whole_us for trial in trials]
    queued = [trial.queued_share for trial in trials]
    # A probe follows each trial, so two stand beside it.
    probes = [max(each.probe_us or 1 for each in trials[max(place - 1, 0) : place + 1]) for place in range(len(trials))]
    usual_us = usual(times)

    def harmless(signal: Sequence[float]) -> float:
        """A level that trials have met at their usual speed."""
        met = sorted(level for level, time in zip(signal, times, strict=True) if time <= _AS_USUAL * usual_us)
        return met[3 * (len(met) - 1) // 4]

    calm_share, calm_probe, found = harmless(queued), harmless(probes), []
    for trial, time, share, probe in zip(trials, times, queued, probes, strict=True):
        on_cpu = 1.0 if trial.cpu_us is None else min(trial.cpu_us / max(time * (1 - share), 1), 1.0)
        by_host = 1 - on_cpu + on_cpu * min(1.0, calm_probe / probe) ** _PROBE_POWER
        by_queue = min(1.0, (1 - share) / (1 - calm_share)) ** _QUEUE_POWER
        found.append(max(time * by_host * by_queue, min(usual_us, time)) / 1e6)
    return found


def slowest_quarter_s(processes: Sequence[Process]) -> float | None:
    times = [time for process in processes for time in unexplained_s(process)]
    return slowest_quarter(times) if len(times) >= _FEWEST_TRIALS else None


def slowest_quarter(times: Sequence[float]) -> float:
    return fmean(sorted(times)[-math.ceil(len(times) / 4) :])


def usual(times: Sequence[float]) -> float:
    """The lower quartile, since up to half of the calls may be slow."""
    return sorted(times)[len(times) // 4]
