"""The figures of single trials, and their percentiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.samples import Process, Trial

__tracebackhide__ = True


@dataclass(frozen=True)
class TrialResult:
    """One of `result.trials`. A figure that it does not have is `None`."""

    ttft_s: float | None = None
    tokens_per_second: float | None = None
    token_gap_s: float | None = None
    answer_s: float | None = None
    latency_s: float | None = None
    call_s: float | None = None
    items_per_second: float | None = None
    real_time_factor: float | None = None
    token_times_s: tuple[float, ...] = ()
    stages_s: dict[str, float] | None = None
    prompt: int | None = None
    """Its number in `prompts=`, or that of its conversation, from 1."""
    error: str | None = None
    """Under load, why the request failed."""


def figures_of(measurement: Measurement, process: Process, trial: Trial) -> TrialResult:
    rows = {name: row for name, row in METRICS.items() if hasattr(TrialResult, name) and measurement.kind in row.kinds}
    return TrialResult(
        **{name: row.of_trial(process, trial) for name, row in rows.items() if row.of_trial},  # type: ignore[arg-type]
        token_gap_s=max(trial.waits_us[1:]) / 1e6 if trial.waits_us[1:] else None,
        token_times_s=() if measurement.kind == "call" else trial.token_times_s,
        stages_s={name: each / 1e6 for name, each in trial.stages_us.items()},
        prompt=None if trial.prompt is None else measurement.prompts[trial.prompt][0],
    )


def parse_percentile(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 1 <= float(value) < 100:
        raise InputError(f"percentile must be a number from 1 to under 100, such as 95, not {value!r:.60}.")
    return float(value)


def trials_needed(percentile: float) -> int:
    """The fewest trials of which one lies beyond the percentile."""
    return math.ceil(round(100 / min(percentile, 100 - percentile), 6))


def at_percentile(best_first: Sequence[float], percentile: float) -> float:
    """The figure that so many in a hundred meet."""
    return best_first[math.ceil(round(len(best_first) * percentile / 100, 6)) - 1]
