"""From the waits of trials to figures. Each gives `None` for a figure that is unknown."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from statistics import median
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pytest_llmperf.records.samples import Process, Trial

Formula = Callable[[Process, Trial], float | None]

# No engine makes a token this quickly, so whatever follows the first token so closely came with it.
_WITH_FIRST_US = 50
# Output that arrives within this span was buffered, and says nothing about decoding.
_SHORTEST_DECODE_US = 1_000
# A reader that loses its core splits a burst, but not into more parts than this.
_MOST_PAUSES = 3
# A GPU's counter of energy moves only about ten times a second.
_SHORTEST_METERED_S = 0.5


def decode_waits_us(trial: Trial) -> tuple[int, ...]:
    """The waits for the tokens that came after the first token's burst. Empty if there is no decode speed."""
    waits = trial.waits_us
    span_us = sum(waits) - waits[0]
    if span_us < _SHORTEST_DECODE_US:
        return ()
    if span_us - (trial.queued_us or 0) < _SHORTEST_DECODE_US and len(bunches(trial)) - 1 <= most_pauses(len(waits)):
        return ()
    with_first, elapsed = 1, waits[1]
    while elapsed <= _WITH_FIRST_US:
        with_first += 1
        elapsed += waits[with_first]
    return waits[with_first:]


def most_pauses(tokens: int) -> int:
    return min(_MOST_PAUSES, tokens // 8)


def bunches(trial: Trial) -> list[int]:
    """How many tokens came at each moment at which any came."""
    starts = [place for place, wait in enumerate(trial.waits_us) if not place or wait > _WITH_FIRST_US]
    return [later - earlier for earlier, later in pairwise([*starts, len(trial.waits_us)])]


def answer_time(_: Process, trial: Trial) -> float | None:
    if trial.reasoning is None or trial.reasoning >= len(trial.waits_us):
        return None
    return sum(trial.waits_us[: trial.reasoning + 1]) / 1e6


def decode_speed(process: Process, trial: Trial) -> float | None:
    return per_second(process.batch_size * len(decode_waits_us(trial)), sum(trial.waits_us) - trial.waits_us[0])


def speeds_by_depth(processes: Sequence[Process]) -> dict[int, float]:
    """A sweep's tokens a second by rising depth: the median over the processes that reached it."""
    found = defaultdict(list)
    for process in processes:
        for trial in process.trials:
            if trial.depth is not None and (speed := decode_speed(process, trial)):
                found[trial.depth].append(speed)
    return {depth: median(found[depth]) for depth in sorted(found)}


def new_length_penalties(processes: Sequence[Process], bound: Literal["least", "most"] | None = None) -> list[float]:
    """For each trial at new lengths, a token's time over that in its repeat, in rising order.

    A `bound` takes the wait for a core out of one of the two.
    """

    def token_us(trial: Trial, *, less_waiting: bool) -> float | None:
        waits = sorted(decode_waits_us(trial))
        working = 1 - less_waiting * trial.queued_share
        return working * waits[len(waits) // 4] if waits else None  # The lower quartile, since noise only adds time.

    pairs = (zip(process.unseen, process.seen_again, strict=False) for process in processes)
    times = [
        (token_us(first, less_waiting=bound == "least"), token_us(again, less_waiting=bound == "most"))
        for each in pairs
        for first, again in each
    ]
    return sorted(first / again for first, again in times if first and again)


def waits_by_position(trials: Sequence[Trial]) -> NDArray[np.float64]:
    """Microseconds, with a row for each trial and a column for each token.

    Where outputs differ in length, only positions that most trials reached count, and only those
    trials: a median of one or two waits would be mostly noise.
    """
    length = sorted(len(trial.waits_us) for trial in trials)[(len(trials) - 1) // 2]
    return np.array([trial.waits_us[:length] for trial in trials if len(trial.waits_us) >= length], dtype=np.float64)


def longest_gap(processes: Sequence[Process]) -> tuple[float, int] | tuple[None, None]:
    """Of tokens 2 to N, the longest median wait in seconds, and that token's position counted from 1."""
    waits = waits_by_position([trial for process in processes for trial in process.trials])
    if waits.shape[1] < 2:
        return None, None
    gaps = np.median(waits[:, 1:], axis=0)
    return float(gaps.max()) / 1e6, int(gaps.argmax()) + 2


def per_second(tokens: int | None, elapsed_us: int) -> float | None:
    return tokens * 1e6 / elapsed_us if tokens and elapsed_us else None


def known_median(values: Iterable[float | None]) -> float | None:
    known = [each for each in values if each is not None]
    return median(known) if known else None


def median_of_most(values: Sequence[float | None]) -> float | None:
    """The median, if at least half of the values are known. What only a few trials show is chance."""
    return known_median(values) if 2 * values.count(None) <= len(values) else None


def under_load(name: str, otherwise: Formula | None = None) -> Formula:
    """Scales each slice's figure so that their median is the whole run's. A stall in one slice then counts in full."""

    def formula(process: Process, trial: Trial) -> float | None:
        if process.under_load is None:
            return otherwise(process, trial) if otherwise else None
        whole: float | None = getattr(process.under_load, name)
        own = getattr(trial.under_load, name, None)
        usual = known_median(getattr(each.under_load, name, None) or None for each in process.trials)
        return whole * own / usual if whole and own and usual else whole

    return formula


def joules_per_token(process: Process) -> float | None:
    metered = [trial for trial in process.trials if trial.millijoules is not None]
    slices = [trial.under_load for trial in metered if trial.under_load]
    seconds = sum(each.seconds for each in slices or metered)
    tokens = sum(each.tokens or 0 for each in slices) if slices else sum(len(each.waits_us) for each in metered)
    if seconds < _SHORTEST_METERED_S or not tokens:
        return None
    return sum(each.millijoules or 0 for each in metered) / 1e3 / (tokens * process.batch_size)


def requests_and_failures(processes: Sequence[Process]) -> tuple[int, int]:
    runs = [process.under_load for process in processes if process.under_load]
    return sum(run.requests for run in runs), sum(run.requests - run.answered for run in runs)


def error_rate(processes: Sequence[Process]) -> float | None:
    requests, failures = requests_and_failures(processes)
    return failures / requests if requests else None


def spread_us(processes: Sequence[Process]) -> tuple[int, ...]:
    """Of the latencies under load: at each percentile, the median over the processes."""
    known = [each.under_load.spread_us for each in processes if each.under_load and each.under_load.spread_us]
    return tuple(round(median(each)) for each in zip(*known, strict=False))


def answer_length(processes: Sequence[Process]) -> float:
    """In tokens. Under load the mean, and else the median."""
    if runs := [each.under_load for each in processes if each.under_load]:
        return median((run.tokens or 0) / max(run.answered, 1) for run in runs)
    return median(len(trial.waits_us) for process in processes for trial in process.trials)
