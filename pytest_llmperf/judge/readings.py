"""The ways to read the cost of a generation.

The clock sees every slowdown, and all of the noise. Each other reading leaves out some noise, and with it some kinds of
slowdown. `estimate.py` takes the steadiest one that the more complete ones do not contradict.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pytest_llmperf.records.formulas import decode_waits_us
from pytest_llmperf.records.samples import Trial

Floats = NDArray[np.float64]

# If the quickest tokens take less than this share of the mean, tokens arrive in bunches, and that reading is useless.
_BUNCHED = 0.5
# Threads that wait for each other can be queued for longer, in sum, than the trial lasts.
_LEAST_RUNNING = 0.01


@dataclass(frozen=True)
class Reading:
    costs: Floats
    """For each trial, the logarithm of its cost."""
    is_mean: bool = True
    """It covers all of the code's time, so a pass can rest on it."""
    is_quick: bool = False
    """A worker is summarized by its quickest trials, since noise only adds time. Not for workers that took turns."""
    host: float = 0.0
    """How much the host's change of speed is expected to add to the change in this reading."""
    less_host: bool = False
    """`host` has been subtracted from the costs."""
    less_wait: bool = False
    """The wait for a core has been subtracted."""


def read(name: str, trials: Sequence[Trial], clock: Floats, *, paired: bool, in_turns: bool) -> Iterator[Reading]:
    """The readings that suit these trials, the most complete first."""
    yield Reading(clock)
    # Only pairs are also read without the wait for a core. Readings that keep it get `Sides.delays` as an allowance.
    if paired and any(trial.queued_us for trial in trials):
        counted = [max(0, (trial.queued_us or 0) - (trial.inferred_us or 0)) for trial in trials]
        yield Reading(clock + _running(trials, counted), less_wait=True)
        if any(trial.inferred_us for trial in trials):  # That part may be sleep.
            every = [trial.queued_us or 0 for trial in trials]
            yield Reading(clock + _running(trials, every), is_mean=False, less_wait=True)
    if not in_turns:
        yield Reading(clock, is_quick=True)
    quick = (
        np.log([_quick_share(trial) for trial in trials])
        if name == "tokens_per_second" and not trials[0].under_load
        else None
    )
    if quick is not None and np.median(quick) > np.log(_BUNCHED):
        yield Reading(clock + quick, is_mean=False, is_quick=True)


def _running(trials: Sequence[Trial], queued_us: Sequence[int]) -> Floats:
    """The logarithm of the share of each trial that is left without that wait."""
    left = [1 - queued / max(1, trial.whole_us) for trial, queued in zip(trials, queued_us, strict=True)]
    return np.log(np.maximum(left, _LEAST_RUNNING))


def _quick_share(trial: Trial) -> float:
    """The mean wait of the quickest quarter of the trial's tokens, over the mean wait of all."""
    waits = sorted(decode_waits_us(trial))
    count = max(1, len(waits) // 4)
    return max(1, sum(waits[:count])) / count * len(waits) / sum(waits)
