"""How two sides of a `compare()` differ: the ratio of their costs, and whether they did the same work."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median, stdev

import numpy as np

from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.samples import Process
from pytest_llmperf.records.verdicts import Ratio
from pytest_llmperf.verdict.change import student_quantile

# Two-sided, 95%.
_CONFIDENCE = 0.975
# How far a ratio lies from its true value for a whole process, as a logarithm: each side has luck of its own, such as
# where its memory lies. Where the sides cannot take turns, the machine drifts between them too.
_LUCK_IN_TURNS, _LUCK_APART = 0.018, 0.05
_BLIND_JITTER = 0.06
# The standard error of a median, over that of a mean; and the standard deviation, over the median deviation.
_MEDIAN_ERROR, _DEVIATION = 1.25, 1.48
_SAME_COUNT = 0.03
# A wider one says no more, and would overflow.
_WIDEST_MARGIN = 100.0


def ratio_metrics() -> list[str]:
    return [name for name, metric in METRICS.items() if metric.of_trial or metric.unit == "bytes"]


def ratio(metric: str, side: Measurement, other: Measurement) -> Ratio | None:
    """`side`'s cost over `other`'s, with its 95% interval."""
    if not METRICS[metric].of_trial:
        return _exact_ratio(metric, side.processes, other.processes)
    in_turns = bool(side.entrant and side.entrant.in_turns)
    pairs = [_log_ratios(metric, *pair) for pair in zip(side.processes, other.processes, strict=False)]
    if not (pairs := [each for each in pairs if each]):
        return None
    middles = [median(each) for each in pairs]
    within = fmean(_median_variance(each) for each in pairs) + (_LUCK_IN_TURNS if in_turns else _LUCK_APART) ** 2
    error = math.sqrt(max(within, stdev(middles) ** 2 if len(middles) > 2 else 0) / len(middles))
    middle = fmean(middles)
    margin = min(student_quantile(_CONFIDENCE, max(sum(map(len, pairs)) - 1, 3)) * error, _WIDEST_MARGIN)
    return Ratio(math.exp(middle), (math.exp(middle - margin), math.exp(middle + margin)))


def ratios(side: Measurement, other: Measurement) -> dict[str, Ratio]:
    found = {metric: ratio(metric, side, other) for metric in ratio_metrics()}
    return {metric: each for metric, each in found.items() if each}


def unequal_work(sides: Mapping[str, Process]) -> Iterator[str]:
    counts: dict[str, dict[str, float | None]] = {
        "prompt tokens": {label: process.prompt_tokens for label, process in sides.items()},
        "tokens of output": {
            label: process.batch_size * median(len(trial.waits_us) for trial in process.trials)
            for label, process in sides.items()
        },
    }
    for what, by_side in counts.items():
        known = {label: count for label, count in by_side.items() if count}
        if known and max(known.values()) > (1 + _SAME_COUNT) * min(known.values()):
            yield f"{what} ({', '.join(f'{label} {count:,.0f}' for label, count in known.items())})"
    prompt = max(process.prompt_tokens or 0 for process in sides.values())
    cached = {label: process.cached_tokens or 0 for label, process in sides.items()}
    if max(cached.values()) - min(cached.values()) > _SAME_COUNT * prompt:
        yield f"tokens from a cache ({', '.join(f'{label} {count:,}' for label, count in cached.items())})"
    if len({process.unit for process in sides.values()}) > 1:
        yield f"what is counted ({', '.join(f'{label} {process.unit}' for label, process in sides.items())})"


def _exact_ratio(metric: str, side: Sequence[Process], other: Sequence[Process]) -> Ratio | None:
    ours, theirs = METRICS[metric].value(side), METRICS[metric].value(other)
    unlike = len({process.memory.source for process in (*side, *other) if process.memory}) > 1
    return Ratio(ours / theirs, (ours / theirs, ours / theirs)) if ours and theirs and not unlike else None


def _log_ratios(metric: str, side: Process, other: Process) -> list[float]:
    """For each round. Its two trials met the same moment of the machine."""
    sign, read = (-1 if METRICS[metric].unit == "rate" else 1), METRICS[metric].of_trial
    assert read is not None
    pairs = ((read(side, ours), read(other, theirs)) for ours, theirs in zip(side.trials, other.trials, strict=False))
    return [sign * math.log(ours / theirs) for ours, theirs in pairs if ours and theirs]


def _median_variance(values: Sequence[float]) -> float:
    deviation = _DEVIATION * float(np.median(np.abs(np.subtract(values, median(values)))))
    return (_MEDIAN_ERROR * (deviation if len(values) > 2 else _BLIND_JITTER)) ** 2 / len(values)
