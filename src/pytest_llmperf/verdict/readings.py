"""A process's trials, boiled down to one figure of a metric's cost, read in two ways.

Noise only adds time, so the *fast* reading (each token at its quickest over a few trials) is the steadier on a
shared machine. It is blind to a cost that moves from token to token, which the *typical* reading (the median) sees.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import median

import numpy as np
from numpy.typing import NDArray

from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.samples import Process
from pytest_llmperf.verdict.metrics import PER_PROCESS, PER_TRIAL, waits_by_position

Floats = NDArray[np.float64]

# The fast end is the expected best of this many trials. The plain minimum would favour the side with more trials.
_FAST_OF = 4
# A probe is shorter than a token and finds a calm moment more easily, so it gets fewer tries.
_PROBE_FAST_OF = 2
# The best of three normal draws lies 0.85 standard deviations under the median.
_JITTER_OF, _JITTER_DEVIATIONS = 3, 0.85
_ONE_MICROSECOND = 1e-6
_POSITIONS = {
    "ttft_s": slice(1),
    "prefill_tokens_per_second": slice(1),
    "tokens_per_second": slice(1, None),
    "end_to_end_tokens_per_second": slice(None),
    "latency_s": slice(None),
}


@dataclass(frozen=True)
class Reading:
    """Cost and probe are logarithms of seconds, so that a difference is a relative change."""

    cost: float
    probe: float | None
    jitter: float
    """The standard deviation, from trial to trial, of what went into `cost`."""


@dataclass(frozen=True)
class Sample:
    """One metric in one process."""

    process: Process
    fast: Reading
    typical: Reading
    trial_costs: Floats
    trial_probes: Floats


class Reader:
    """Reads the processes of one comparison, all in the same way, so that no side is favoured."""

    def __init__(self, processes: Sequence[Process]) -> None:
        self._tries = min(_FAST_OF, *(len(process.trials) for process in processes))
        self._by_token = all(len({len(trial.waits_us) for trial in process.trials}) == 1 for process in processes)
        self._waits = {id(process): self._ends(waits_by_position(process.trials) / 1e6) for process in processes}
        self._probes = {id(process): self._read_probes(process) for process in processes}

    def samples(self, metric: str, processes: Sequence[Process]) -> list[Sample]:
        """Of the processes that know the metric."""
        samples = (self._sample(metric, process) for process in processes)
        return [sample for sample in samples if sample]

    def _sample(self, metric: str, process: Process) -> Sample | None:
        waits = self._waits[id(process)]
        if metric == "token_gap_s":
            if waits.shape[1] < 2:
                return None
            costs = np.array([max(trial.waits_us[1:], default=0) / 1e6 for trial in process.trials])
            by_trial = by_token = waits[:, 1:].max(axis=1)
        else:
            costs = _costs_s(metric, process)
            if not costs.size:
                return None
            by_trial = by_token = self._ends(costs)
            if self._by_token and metric in _POSITIONS:
                spans = waits[:, _POSITIONS[metric]].sum(axis=1)
                by_token = spans * (by_trial[3] / spans[3] if spans[3] else 1.0)
        probes, fast_probe, typical_probe = self._probes[id(process)]
        fast, _, token_jitter = _logs(by_token)
        _, typical, trial_jitter = _logs(by_trial)
        return Sample(
            process,
            fast=Reading(fast, fast_probe, token_jitter),
            typical=Reading(typical, typical_probe, trial_jitter),
            trial_costs=np.log(np.maximum(costs, _ONE_MICROSECOND)),
            trial_probes=probes,
        )

    def _ends(self, values: Floats) -> Floats:
        """Along the trials: the fast end, the median, the best of three, and the mean."""
        return _weights(len(values), self._tries) @ np.sort(values, axis=0)

    def _read_probes(self, process: Process) -> tuple[Floats, float | None, float | None]:
        probes = sorted(trial.probe_us / 1e6 for trial in process.trials if trial.probe_us)
        if not probes:
            return np.empty(0), None, None
        fast = _best_of(len(probes), min(self._tries, _PROBE_FAST_OF)) @ probes
        return np.log(probes), math.log(fast), math.log(median(probes))


def _costs_s(metric: str, process: Process) -> Floats:
    """For each trial the time, which for a rate is the time per token."""
    if metric in PER_PROCESS:
        values = [PER_PROCESS[metric](process)]
    else:
        values = [PER_TRIAL[metric](process, trial) for trial in process.trials]
    known = np.array([value for value in values if value is not None], dtype=np.float64)
    return 1 / known if METRICS[metric].kind == "rate" else known


def _logs(ends: Floats) -> tuple[float, float, float]:
    """Fast end, median and jitter. Jitter is read off the fast half, where one hiccup cannot inflate it."""
    fast, middle, best_of_three = (math.log(max(end, _ONE_MICROSECOND)) for end in ends[:3].tolist())
    return fast, middle, max(0.0, middle - best_of_three) / _JITTER_DEVIATIONS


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
