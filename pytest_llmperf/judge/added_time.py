"""The least time that a run's added work must cost, however slow the machine happened to be."""

from pytest_llmperf.judge.machine_state import worst_interference
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.phases import changed_counts, time_us
from pytest_llmperf.records.samples import probe_ms
from pytest_llmperf.records.work import UNLISTED, Phase, Totals, Work, are_comparable, cost

# Microseconds that one more of each costs at the very least, where the host probe takes this long.
# Real code takes several times as long.
_AT_PROBE_MS = 4.0
_LEAST_US = {"python_calls": 0.06, "operators": 0.5, "kernels": 1.5}
# Likewise for filling memory on a CPU, at 200 GB/s.
_LEAST_US_PER_BYTE = 1 / 200_000
# Tracing makes code with many small calls look up to this many times dearer than the rest.
_TRACER_BIAS = 3
# Added arithmetic may run this many times as fast as that of the prefill.
_BEYOND_PREFILL = 4
_SAME_CALLS = 1.05


def least_us(old: Measurement, new: Measurement, phase: Phase) -> float:
    """On the baseline's machine. Work that was saved counts against work that was added."""
    if not (old.work and new.work and are_comparable(old.work, new.work)):
        return 0.0
    before, after, took_us = old.work.totals(phase), new.work.totals(phase), time_us(old, phase)
    host = (probe_ms(old.processes) or _AT_PROBE_MS) / _AT_PROBE_MS
    on_host = host * sum(_growth(before, after, name) * each_us for name, each_us in _LEAST_US.items())
    if before.gpu_us is None and old.setup is not None and not old.setup.gpu_share:
        on_host += max(_growth(before, after, name) for name in ("allocated_bytes", "moved_bytes")) * _LEAST_US_PER_BYTE
    if before.gpu_us is None and old.work.prefill.flops and not (old.setup and old.setup.gpu_share):
        # Prefill is where the machine has shown how fast it can compute.
        each_us = time_us(old, "prefill") / old.work.prefill.flops / _BEYOND_PREFILL
        on_host = max(on_host, _growth(before, after, "flops") * each_us)
    # A thread that loses its core stretches some functions and not others.
    if changed_counts(old.work, new.work, phase) and not worst_interference(new.processes):
        on_host = max(on_host, took_us * _added_share(old.work, new.work, phase) / _TRACER_BIAS)
    if before.gpu_us is None or after.gpu_us is None:
        return on_host
    # The host and the GPU work side by side, so the busier one sets the pace. A neighbour on the GPU
    # stretches the same kernels, so their time counts only if they do other work.
    on_gpu = after.gpu_us - took_us if _growth(before, after, "kernels") or _growth(before, after, "flops") > 0 else 0.0
    return max(on_gpu, on_host - (took_us if before.gpu_us > took_us / 2 else 0))


def _growth(before: Totals, after: Totals, name: str) -> float:
    was, now = getattr(before, name), getattr(after, name)
    return 0.0 if was is None or now is None else float(now - was)


def _added_share(old: Work, new: Work, phase: Phase) -> float:
    """Functions that make as many calls as before are a yardstick: they ran in the same moments as the new work."""
    unlisted = cost(old.functions.get(UNLISTED, (0, 0, 0, 0)), phase)
    same_old = same_new = added = saved = 0.0
    for name in (old.functions.keys() | new.functions.keys()) - {UNLISTED}:
        was_calls, was_us = cost(old.functions[name], phase) if name in old.functions else unlisted
        calls, took_us = cost(new.functions.get(name, (0, 0, 0, 0)), phase)
        if calls > _SAME_CALLS * was_calls:
            added += took_us * (1 - was_calls / calls)
        elif name in old.functions and was_calls > _SAME_CALLS * calls:
            saved += was_us * (1 - calls / was_calls)
        elif name in old.functions:
            same_old, same_new = same_old + was_us, same_new + took_us
    total_us = old.totals(phase).python_us or 0
    if not same_new or same_old < total_us / 2:
        return 0.0
    return (added * same_old / same_new - saved) / total_us
