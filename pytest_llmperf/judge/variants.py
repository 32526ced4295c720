"""How two sides of a `compare()` differ: the ratio of their costs, and whether they did the same work."""

from collections.abc import Iterator, Mapping
from statistics import median

from msgspec.structs import replace

from pytest_llmperf.judge.estimate import timings
from pytest_llmperf.judge.gate import share
from pytest_llmperf.judge.sides import Sides
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.metrics import METRICS, value
from pytest_llmperf.records.samples import Process
from pytest_llmperf.records.verdicts import Ratio

_SAME_COUNT = 0.03


def ratio_metrics() -> list[str]:
    return [
        name
        for name, metric in METRICS.items()
        if (metric.of_trial or metric.unit == "bytes") and metric.kinds != ("load",)
    ]


def ratio(metric: str, side: Measurement, other: Measurement) -> Ratio | None:
    """`side`'s cost over `other`'s, with its 95% interval."""
    if not {side.kind, other.kind} <= {*METRICS[metric].kinds}:
        return None
    if METRICS[metric].unit == "bytes":
        was, now = value(metric, other), value(metric, side)
        if was is None or now is None or not METRICS[metric].is_comparable(other, side):
            return None
        return Ratio(exact := max(now, 1) / max(was, 1), (exact, exact))
    timing = next(timings(metric, Sides(_with_turns(other), _with_turns(side), paired=True), 0.0), None)
    if timing is None:
        return None
    # Variants can spread their time over the tokens in quite different ways, so only the mean compares them.
    low, high = timing.mean.interval
    return Ratio(1 + share(timing.mean.size), (1 + share(low), 1 + share(high)))


def is_faster(found: Ratio, by: float) -> bool | None:
    """Whether the other variant takes at least the share `by` longer. `found` is its cost over ours.

    `None` is undecided, and another process could settle it.
    """
    low, high = found.interval
    if found.value >= 1 + by and low > 1:
        return True
    return False if high <= 1 + by else None


def ratios(side: Measurement, other: Measurement) -> dict[str, Ratio]:
    found = {metric: ratio(metric, side, other) for metric in ratio_metrics()}
    return {metric: each for metric, each in found.items() if each}


def unequal_work(sides: Mapping[str, Process]) -> Iterator[str]:
    """Each amount of work that differs between the variants, in words."""
    counts: dict[str, dict[str, float | None]] = {
        "prompt tokens": {label: process.prompt_tokens for label, process in sides.items()},
        "tokens of output": {
            label: process.batch_size * median(len(trial.waits_us) for trial in process.trials)
            for label, process in sides.items()
            if not process.items
        },
        "items": {label: process.items for label, process in sides.items()},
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


def _with_turns(side: Measurement) -> Measurement:
    """Numbers the turns where a file has none, if its variants took turns."""
    if not (side.variant and side.variant.in_turns) or any(each.trials[0].turn is not None for each in side.processes):
        return side
    numbered = (
        replace(process, trials=tuple(replace(trial, turn=turn) for turn, trial in enumerate(process.trials)))
        for process in side.processes
    )
    return replace(side, processes=tuple(numbered))
