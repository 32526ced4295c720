"""Several levels of load on one target."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from pytest_llmperf.records.measurement import Level, Measurement
from pytest_llmperf.records.verdicts import Outcome

_MOST_REQUESTS = 0.95


def curves(outcomes: Iterable[Outcome]) -> list[list[Outcome]]:
    """The outcomes of each `under_load()` that measured two or more levels, from the lightest level up."""
    groups: dict[tuple[object, ...], list[tuple[float, Outcome]]] = {}
    for outcome in outcomes:
        measurement, level = outcome.measurement, outcome.measurement.level
        if level and level.curve is not None and measurement.processes:
            key = outcome.id, level.curve, measurement.machine, level.rate is None
            groups.setdefault(key, []).append((level.rate or level.users or float("inf"), outcome))
    return [[each for _, each in sorted(levels, key=lambda pair: pair[0])] for levels in groups.values() if levels[1:]]


def has_slo(levels: Sequence[Measurement]) -> bool:
    return all(
        process.under_load and process.under_load.good is not None for each in levels for process in each.processes
    )


def most_within_slo(levels: Sequence[Measurement]) -> Level | None:
    """The heaviest level that meets the SLO, with all lighter ones meeting it too."""
    return next((each.level for each in reversed(list(takewhile(_meets_slo, levels)))), None)


def _meets_slo(level: Measurement) -> bool:
    runs = [process.under_load for process in level.processes if process.under_load]
    return sum(run.good or 0 for run in runs) >= _MOST_REQUESTS * sum(run.requests for run in runs)
