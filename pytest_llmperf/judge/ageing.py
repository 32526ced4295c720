"""A slowdown that sets in after many calls. The median of all trials misses it, so the last ones are judged too."""

from collections.abc import Sequence
from statistics import median

from msgspec.structs import replace

from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.metrics import METRICS, Tolerances
from pytest_llmperf.records.samples import Process, Trial
from pytest_llmperf.records.units import duration

_FEWEST_TRIALS = 30


def trend(baseline: Measurement, run: Measurement, tolerances: Tolerances) -> str | None:
    """In words, if every process of the run grew slower, and by more than the baseline's did."""
    if run.is_sweep or not all(map(_is_long, run.processes)):
        return None
    before = [last / first for first, last in map(_ends_us, filter(_is_long, baseline.processes))]
    allowed = (1 + tolerances.get("call_s", tolerances.get("latency_s", 0))) * max(1.0, median(before or [1.0]))
    ends = list(map(_ends_us, run.processes))
    if not all(last > allowed * first + METRICS["call_s"].floor * 1e6 for first, last in ends):
        return None
    first, last = map(median, zip(*ends, strict=True))
    count = len(run.processes[0].trials)
    return f"trend: calls grow slower, from {duration(first)} at first to {duration(last)} by the last of {count:,}"


def late_part(measurement: Measurement) -> Measurement:
    def of(process: Process) -> Process:
        return replace(process, trials=process.trials[-_quarter(process) :]) if _is_long(process) else process

    return replace(measurement, processes=tuple(map(of, measurement.processes)))


def _is_long(process: Process) -> bool:
    """Of several prompts, the late part must hold each."""
    return len(process.trials) >= max(_FEWEST_TRIALS, 4 * len({trial.prompt for trial in process.trials}))


def _quarter(process: Process) -> int:
    return len(process.trials) // 4


def _ends_us(process: Process) -> tuple[float, float]:
    def whole_us(trials: Sequence[Trial]) -> float:
        return max(1.0, median(trial.whole_us for trial in trials))

    return whole_us(process.trials[: _quarter(process)]), whole_us(process.trials[-_quarter(process) :])
