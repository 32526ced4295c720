"""The fastest that decoding could be: each token must read the active weights and the KV cache once."""

from typing import Literal

from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.phases import time_us
from pytest_llmperf.records.verdicts import SpeedLimit

# Good kernels reach half of the bandwidth or more, and a device that is idle this much is waiting for the host.
_MEMORY_BOUND = 0.5
_HOST_BOUND = 0.6


def of(measurement: Measurement) -> SpeedLimit | None:
    setup, work = measurement.setup, measurement.work
    if not (setup and setup.step_bytes and work and work.bandwidth_bytes_per_s and measurement.processes):
        return None
    process, step_us = measurement.processes[0], time_us(measurement, "decode")
    if not step_us or measurement.ends_by_itself:
        return None
    depth = (process.prompt_tokens or 0) + process.batch_size * len(process.trials[0].waits_us) / 2
    read_bytes = setup.step_bytes + (setup.kv_bytes or 0) * depth
    least_us = 1e6 * read_bytes / work.bandwidth_bytes_per_s
    totals = work.decode
    gpu_busy = None if totals.gpu_us is None else min(totals.gpu_us / step_us, 1.0)
    busy = gpu_busy if setup.gpu_share else None if totals.operator_us is None else totals.operator_us / step_us
    reached = least_us / step_us
    if reached > 1:  # A step gave several tokens, or the weights fit in the processor's cache.
        return None
    bound: Literal["host", "memory", "compute"] | None = None
    if reached >= _MEMORY_BOUND:
        bound = "memory"
    elif busy is not None:
        bound = "host" if busy < _HOST_BOUND else "compute"
    return SpeedLimit(
        tokens_per_second=1e6 * process.batch_size / least_us,
        reached=reached,
        read_bytes=round(read_bytes),
        bandwidth_bytes_per_s=work.bandwidth_bytes_per_s,
        gpu_busy=gpu_busy,
        bound=bound,
    )
