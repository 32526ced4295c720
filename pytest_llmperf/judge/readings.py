"""A process's trials, boiled down to one figure of a metric's cost, read in up to three ways.

Noise only adds time, so the nearer a reading lies to the fast end, the steadier it is on a shared machine,
and the more kinds of slowdown it is blind to. From the steadiest to the most complete:

- `floor`, for decoding: the quickest token of a trial, scaled up for the positions that are slow in most trials.
- `fast`: each token at its quickest over a few trials. Blind to a cost that moves from token to token.
- `typical`: the median trial, which is the figure on show.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pytest_llmperf.records.formulas import waits_by_position
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.samples import Process

Floats = NDArray[np.float64]
Way = Literal["floor", "fast", "typical"]

ONE_MICROSECOND = 1e-6
# Fewer trials than this cannot show their jitter, so it is assumed.
TRIALS_FOR_JITTER = 3

# The fast end is the expected best of this many trials. The plain minimum would favour the side with more trials.
_FAST_OF = 5
# A probe is shorter than a token and finds a calm moment more easily, so it gets fewer tries.
_PROBE_FAST_OF = 3
# The best of three normal draws lies 0.85 standard deviations under the median.
_JITTER_OF, _JITTER_DEVIATIONS = 3, 0.85
# A floor under this share of the fast reading comes from tokens that arrive in bunches, and is no pace.
_LOWEST_FLOOR = 0.5
# The rows of what `Reader._ends` gives.
_FAST, _MEDIAN, _BEST_OF_THREE, _MEAN = range(4)


@dataclass(frozen=True)
class Reading:
    """Costs and probes are logarithms of seconds, so that a difference is a relative change."""

    cost: float
    probe: float | None
    jitter: float
    """The standard deviation, from trial to trial, of what went into `cost`."""
    trial_costs: Floats


@dataclass(frozen=True)
class ProcessReading:
    """One metric in one process."""

    process: Process
    readings: dict[Way, Reading]
    """The most complete first."""
    trial_probes: Floats


@dataclass(frozen=True)
class _Probes:
    each: Floats
    fast: float | None
    typical: float | None


class Reader:
    """Reads the processes of one comparison, all in the same way, so that no side is favoured."""

    def __init__(self, processes: Sequence[Process]) -> None:
        self._tries = min(_FAST_OF, *(len(process.trials) for process in processes))
        self._same_length = len({len(trial.waits_us) for process in processes for trial in process.trials}) == 1
        self._same_length &= not any(process.under_load for process in processes)
        # By identity, since hashing a process would walk all its waits.
        self._waits = {id(process): waits_by_position(process.trials) / 1e6 for process in processes}
        self._probes = {id(process): self._read_probes(process) for process in processes}

    def read(self, metric: str, processes: Sequence[Process]) -> list[ProcessReading]:
        """Of the processes that know the metric."""
        found = (self._read_process(metric, process) for process in processes)
        return [each for each in found if each]

    def _read_process(self, metric: str, process: Process) -> ProcessReading | None:
        waits = self._waits[id(process)]
        if metric == "token_gap_s":
            if waits.shape[1] < 2:
                return None
            costs, by_trial = waits[:, 1:].max(axis=1), self._ends(waits[:, 1:]).max(axis=1)
        else:
            costs = _costs_s(metric, process)
            if not costs.size:
                return None
            by_trial = self._ends(costs)
        probes = self._probes[id(process)]
        readings: dict[Way, Reading] = {"typical": _reading(by_trial, _MEDIAN, probes.typical, costs)}
        if self._same_length and (added_up := METRICS[metric].waits):
            span = np.maximum(waits[:, added_up], ONE_MICROSECOND)
            to_cost = by_trial[_MEAN] * len(span) / span.sum()
            readings["fast"] = _reading(self._ends(span).sum(axis=1) * to_cost, _FAST, probes.fast, costs)
            if metric == "tokens_per_second":
                floors = self._floors(span) * to_cost
                floor = _reading(self._ends(floors), _FAST, probes.fast, floors)
                if floor.cost > readings["fast"].cost + math.log(_LOWEST_FLOOR):
                    readings["floor"] = floor
        else:
            readings["fast"] = _reading(by_trial, _FAST, probes.fast, costs)
        return ProcessReading(process, readings, probes.each)

    def _read_probes(self, process: Process) -> _Probes:
        probes = np.sort([trial.probe_us / 1e6 for trial in process.trials if trial.probe_us])
        if not probes.size:
            return _Probes(probes, None, None)
        fast = _best_of(probes.size, min(self._tries, _PROBE_FAST_OF)) @ probes
        return _Probes(np.log(probes), math.log(fast), math.log(self._ends(probes)[_MEDIAN]))

    def _floors(self, waits: Floats) -> Floats:
        """For each trial, how long it would have taken at the pace of its quickest token."""
        profile = self._ends(waits / self._ends(waits.T)[_MEDIAN][:, None])[_MEDIAN]
        floors: Floats = waits.min(axis=1) * profile.sum()
        return floors

    def _ends(self, values: Floats) -> Floats:
        """Along the first axis: the fast end, the median, the best of three, and the mean."""
        return _weights(len(values), self._tries) @ np.sort(values, axis=0)


def deviation(groups: Sequence[Floats]) -> float:
    """The mean distance from the median."""
    values = np.sort(np.concatenate(groups))
    return float(np.abs(values - values[values.size // 2]).sum()) / values.size if values.size else 0.0


def _costs_s(metric: str, process: Process) -> Floats:
    """For each trial the time, which for a rate is the time per token."""
    row = METRICS[metric]
    values = [row.of_trial(process, trial) for trial in process.trials] if row.of_trial else [row.value([process])]
    known = np.array([value for value in values if value is not None], dtype=np.float64)
    return 1 / np.maximum(known, ONE_MICROSECOND) if row.unit == "rate" else known


def _reading(ends: Floats, row: int, probe: float | None, trial_costs: Floats) -> Reading:
    """Jitter is read off the fast half, where one hiccup cannot inflate it."""
    logs = [math.log(max(end, ONE_MICROSECOND)) for end in ends.tolist()]
    jitter = max(0.0, logs[_MEDIAN] - logs[_BEST_OF_THREE]) / _JITTER_DEVIATIONS
    return Reading(logs[row], probe, jitter, np.log(np.maximum(trial_costs, ONE_MICROSECOND)))


@lru_cache(maxsize=64)
def _weights(count: int, tries: int) -> Floats:
    middle = np.zeros(count)
    middle[(count - 1) // 2] += 0.5
    middle[count // 2] += 0.5
    return np.array([_best_of(count, tries), middle, _best_of(count, _JITTER_OF), _best_of(count, 1)])


@lru_cache(maxsize=64)
def _best_of(count: int, tries: int) -> Floats:
    """For each of `count` sorted values, the chance that it is the least of `tries` drawn from them."""
    tries = min(tries, count)
    draws = math.comb(count, tries)
    return np.array([math.comb(count - 1 - rank, tries - 1) / draws for rank in range(count)])
