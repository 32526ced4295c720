"""Every metric, derived from token times in this one place for every backend."""

from collections.abc import Callable, Iterable, Sequence
from statistics import median

import numpy as np
from numpy.typing import NDArray

from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.samples import Process, Trial

# No engine makes a token this quickly, so whatever follows the first token so closely came with it.
_WITH_FIRST_US = 50
# Output that arrives within this span was buffered, and says nothing about decoding.
_SHORTEST_DECODE_US = 1_000
# A sweep's first wait only tops up a cache, so it has none of these.
_FROM_THE_START = ("ttft_s", "latency_s", "prefill_tokens_per_second", "end_to_end_tokens_per_second")


def decode_waits_us(trial: Trial) -> tuple[int, ...]:
    """The waits for the tokens that came after the first token's burst. Empty if there is no decode speed."""
    waits = trial.waits_us
    if sum(waits) - waits[0] < _SHORTEST_DECODE_US:
        return ()
    with_first, elapsed = 1, waits[1]
    while elapsed <= _WITH_FIRST_US:
        with_first += 1
        elapsed += waits[with_first]
    return waits[with_first:]


def _rate(tokens: int | None, elapsed_us: int) -> float | None:
    return tokens * 1e6 / elapsed_us if tokens and elapsed_us else None


PER_TRIAL: dict[str, Callable[[Process, Trial], float | None]] = {
    "ttft_s": lambda _, trial: trial.waits_us[0] / 1e6,
    "tokens_per_second": lambda process, trial: _rate(
        process.batch_size * len(decode_waits_us(trial)), sum(trial.waits_us) - trial.waits_us[0]
    ),
    "end_to_end_tokens_per_second": lambda process, trial: _rate(
        process.batch_size * len(trial.waits_us), sum(trial.waits_us)
    ),
    "prefill_tokens_per_second": lambda process, trial: _rate(process.prompt_tokens, trial.waits_us[0]),
    "latency_s": lambda _, trial: sum(trial.waits_us) / 1e6,
}
PER_PROCESS: dict[str, Callable[[Process], float | None]] = {
    "peak_memory_bytes": lambda process: process.memory.peak_bytes if process.memory else None,
    "load_s": lambda process: process.load_s,
    "first_call_s": lambda process: process.first_call_s,
}


def waits_by_position(trials: Sequence[Trial]) -> NDArray[np.float64]:
    """Microseconds, with a row for each trial and a column for each token.

    Where outputs differ in length, only positions that most trials reached count, and only those
    trials: a median of one or two waits would be a measure of luck.
    """
    length = sorted(len(trial.waits_us) for trial in trials)[(len(trials) - 1) // 2]
    return np.array([trial.waits_us[:length] for trial in trials if len(trial.waits_us) >= length], dtype=np.float64)


def longest_gap(trials: Sequence[Trial]) -> tuple[float, int] | None:
    """Of tokens 2 to N, the longest median wait in seconds, and that token's position counted from 1."""
    waits = waits_by_position(trials)
    if waits.shape[1] < 2:
        return None
    gaps = np.median(waits[:, 1:], axis=0)
    return float(gaps.max()) / 1e6, int(gaps.argmax()) + 2


def gap_position(processes: Sequence[Process]) -> int | None:
    gap = _pooled_gap(processes)
    return gap[1] if gap else None


def value(metric: str, processes: Sequence[Process]) -> float | None:
    """The figure shown: the median over processes of each one's median. `None` is unknown."""
    if metric in _FROM_THE_START and processes and processes[0].is_sweep:
        return None
    if metric == "token_gap_s":
        gap = _pooled_gap(processes)
        return gap[0] if gap else None
    if metric == "unseen_tokens_per_second":
        rate = PER_TRIAL["tokens_per_second"]
        return _median(_median(rate(process, trial) for trial in process.unseen) for process in processes)
    if metric in PER_PROCESS:
        return _median(map(PER_PROCESS[metric], processes))
    return _median(_median(PER_TRIAL[metric](process, trial) for trial in process.trials) for process in processes)


def summarize(processes: Sequence[Process]) -> dict[str, float | None]:
    return {metric: value(metric, processes) for metric in METRICS}


def _pooled_gap(processes: Sequence[Process]) -> tuple[float, int] | None:
    return longest_gap([trial for process in processes for trial in process.trials]) if processes else None


def _median(values: Iterable[float | None]) -> float | None:
    known = [each for each in values if each is not None]
    return median(known) if known else None
