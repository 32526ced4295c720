"""The likeliest causes of a slowdown, in plain words."""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain, zip_longest

from pytest_llmperf.explain import differences, output, serving, settings, stalls
from pytest_llmperf.explain.differences import Growth
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.phases import changed_counts, host_ratio, in_phase, phases_of, time_us
from pytest_llmperf.records.units import duration, size
from pytest_llmperf.records.work import PHASES, Phase, Work

_MOST = 5
# Of the baseline's time or memory, the least that is worth calling a cause.
_LEAST_SHARE = 0.02
_LEAST_BYTES = 4 * 2**20


def find_causes(old: Measurement, new: Measurement, metrics: Collection[str], *, sure: bool) -> tuple[str, ...]:
    """For the `metrics` that look worse. Until that is `sure`, times are no evidence and only counts are."""
    ranked: list[Iterable[str]] = []
    plainly: list[str] = []
    if old.work and new.work and old.work.in_threads == new.work.in_threads:
        found = stalls.find(old, new, new.work)
        for phase in phases_of(metrics):
            if sure or changed_counts(old.work, new.work, phase):
                stall = found if phase == "decode" else None
                plainly += stall.in_plain_words(old.work, new.work) if stall else []
                ranked += _in_time(old, new, old.work, new.work, phase, sure, stall)
        if {"peak_memory_bytes", "kept_bytes"} & {*metrics}:
            ranked.insert(1, _in_memory(new, old.work, new.work, found))
    # Each kind of evidence gets a turn, so that one cannot crowd out the rest.
    turns = (line for row in zip_longest(*ranked) for line in row if line)
    in_output = chain(serving.changes(old, new, metrics), output.changes(old, new, metrics)) if sure else ()
    lines = chain(settings.changes(old, new), in_output, plainly, turns, settings.changes_of_build(old, new))
    return tuple(lines)[:_MOST]


def _in_time(
    old: Measurement, new: Measurement, before: Work, after: Work, phase: Phase, sure: bool, stall: stalls.Stall | None
) -> list[Iterable[str]]:
    # A slower host explains a slower row. A faster one is ignored, since native code need not follow the probe.
    least, host = _LEAST_SHARE * time_us(old, phase), max(host_ratio(old, new), 1.0)
    each = in_phase(new, phase)

    def line(title: str, row: Growth, detail: str | None = None) -> str:
        text = f"{duration(row.amount * stall.spread_over)} more {stall.where}" if stall else _growth(row, each)
        return f"{title}: {text}{_novelty(row)}" + (f" ({detail})" if detail else "")

    def rows(table: str, scale: float) -> list[Growth]:
        found = differences.grown(getattr(before, table), getattr(after, table), phase, least=least, host=scale)
        return [row for row in found if sure or row.counted]

    kernels = [line(f"GPU kernel {row.name}", row) for row in rows("kernels", 1.0)]
    kernels[1:1] = [
        f"GPU kernel {name} is gone: it took {duration(amount)} {each}"
        for name, amount in differences.gone(before.kernels, after.kernels, phase)[:1]
        if kernels and amount >= least
    ]
    counts = changed_counts(before, after, phase)
    totals = stall.totals(before, after) if stall else [f"work {each}: {', '.join(counts)}"] if counts else []
    gpu_gain = (after.totals(phase).gpu_us or 0) - (before.totals(phase).gpu_us or 0)
    if kernels and gpu_gain > (time_us(new, phase) - time_us(old, phase)) / 2:
        return [kernels, totals]  # The host's time would only show where it waits for the GPU.
    functions = rows("functions", host)
    lines = [line(row.name, row, after.details.get(row.name)) for row in functions]
    for module in rows("modules", host)[:1]:
        own = [row.amount for row in functions if row.name.startswith(f"{module.name.rpartition('.')[2]}.")]
        if module.amount > 2 * max(own, default=0):
            first = not functions or module.weight > functions[0].weight
            lines.insert(0 if first else 1, line(f"module {module.name}", module))
    operators = [line(f"operator {row.name}", row) for row in rows("operators", host)]
    return [lines, kernels or operators[:1], totals]


def _in_memory(new: Measurement, before: Work, after: Work, stall: stalls.Stall | None) -> Iterator[str]:
    found = [
        (row, phase)
        for phase in PHASES
        for row in differences.grown(before.allocations, after.allocations, phase, least=_LEAST_BYTES)
    ]
    for row, phase in sorted(found, key=lambda each: -each[0].amount)[:2]:
        was = f"{size(row.old[1])} -> " if row.old else ""
        text = f"{was}{size(row.new[1])} {in_phase(new, phase)}"
        if stall and phase == "decode":
            text = f"{size(row.amount * stall.spread_over)} more {stall.where}"
        yield f"{row.name} allocates {text}{_novelty(row)}"


def _growth(row: Growth, each: str) -> str:
    was = f"{duration(row.old[1])} -> " if row.old else ""
    calls = f", {row.old[0]:,g} -> {row.new[0]:,g} calls" if row.old and row.counted else ""
    return f"{was}{duration(row.new[1])} {each}{calls}"


def _novelty(row: Growth) -> str:
    return "" if row.old else ", new" if row.is_new else ", new or negligible before"
