"""Reading a measurement by phase: which metrics belong to it, how long it takes, and how its counts moved."""

import math
from collections.abc import Collection, Iterator

from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.metrics import METRICS, value
from pytest_llmperf.records.samples import probe_ms
from pytest_llmperf.records.units import amount
from pytest_llmperf.records.work import PHASES, Phase, Work, are_comparable

COUNT_TITLES = {
    "python_calls": "Python calls",
    "operators": "operators",
    "flops": "arithmetic operations",
    "moved_bytes": "bytes moved",
    "kernels": "GPU kernels",
    "syncs": "syncs",
    "copies": "copies between host and GPU",
}
# Counts repeat all but exactly. A pipeline's retries and threads move them a little.
_SAME_COUNT = 0.03
# Reading a variable that is set takes a few more calls than finding none, and no time.
_A_HANDFUL = 20


def _phase_metrics(measurement: Measurement) -> dict[Phase, str]:
    """The metric whose cost is each phase's time. All the work of a call counts as its first phase."""
    if measurement.kind == "call":
        return {"prefill": "latency_s"}
    return {"prefill": "ttft_s", "decode": "tokens_per_second"}


def in_phase(measurement: Measurement, phase: Phase) -> str:
    return "a call" if measurement.kind == "call" else "in prefill" if phase == "prefill" else "a token"


def phases_of(metrics: Collection[str]) -> list[Phase]:
    """Decoding first, since what slows each token slows the first one too."""
    return [phase for phase in reversed(PHASES) if any(phase in METRICS[name].phases for name in metrics)]


def time_us(measurement: Measurement, phase: Phase) -> float:
    """From the timed trials. For decoding, that of one step of the batch."""
    name = _phase_metrics(measurement).get(phase)
    figure = value(name, measurement) if name else None
    if not figure:
        return 0
    return 1e6 * figure if phase == "prefill" else 1e6 * measurement.processes[0].batch_size / figure


def host_ratio(old: Measurement, new: Measurement) -> float:
    """How many times slower the host is by its probe. It explains nothing where the work mostly waits."""
    before, after = probe_ms(old.processes), probe_ms(new.processes)
    trials = new.trials
    on_cpu = sum(trial.cpu_us or 0 for trial in trials) > sum(trial.whole_us for trial in trials) / 4
    return after / before if before and after and on_cpu else 1.0


def changed_counts(old: Work, new: Work, phase: Phase, *, more_than: float = -math.inf) -> list[str]:
    """Such as "3,100 -> 27,400 Python calls"."""
    changes = count_changes(old, new, phase)
    return [f"{amount(was)} -> {amount(now)} {word}" for was, now, word in changes if now - was > more_than]


def grown_counts(old: Work, new: Work, phase: Phase) -> list[str]:
    return changed_counts(old, new, phase, more_than=_A_HANDFUL)


def count_changes(old: Work, new: Work, phase: Phase) -> Iterator[tuple[float, float, str]]:
    for name, word in COUNT_TITLES.items() if are_comparable(old, new) else ():
        before, after = getattr(old.totals(phase), name), getattr(new.totals(phase), name)
        if before is not None and after is not None and not is_same_count(before, after):
            yield before, after, word


def is_same_count(before: float, after: float) -> bool:
    return abs(after - before) < max(_SAME_COUNT * before, 1)
