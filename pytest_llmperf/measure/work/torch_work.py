"""From the profiler's events to tables of operators, kernels and allocations."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import takewhile
from typing import get_args

from pytest_llmperf.measure.work.python_tracer import Function
from pytest_llmperf.measure.work.tables import TableBuilder, sums
from pytest_llmperf.measure.work.torch_events import EventKind, ProfilerEvent
from pytest_llmperf.records.work import MATH_FALLBACK, Row, Table

_ATTENTION = {
    "aten::_scaled_dot_product_attention_math": MATH_FALLBACK,
    "aten::_scaled_dot_product_flash_attention": "fused flash kernel",
    "aten::_scaled_dot_product_flash_attention_for_cpu": "fused CPU kernel",
    "aten::_scaled_dot_product_efficient_attention": "fused memory-efficient kernel",
    "aten::_scaled_dot_product_cudnn_attention": "fused cuDNN kernel",
}


def count(
    events: Sequence[ProfilerEvent], token_times_ns: Sequence[int], timeline: Sequence[tuple[int, Function | None]]
) -> tuple[dict[str, Table], str | None]:
    """A table for each kind of event, and the kernel for attention. Copies keep the GPU busy, so are kernels too."""
    builders = {kind: TableBuilder(len(token_times_ns) - 1) for kind in get_args(EventKind)}
    attention, operator = set(), None
    for event in events:
        if event.start_ns > token_times_ns[-1]:
            break
        # A token is known only once its kernels have run, so the clock tells the phase on the GPU too.
        phase, took_us = int(event.start_ns > token_times_ns[0]), (event.end_ns - event.start_ns) / 1e3
        operator = event if event.kind == "operator" else operator
        if event.name in _ATTENTION:
            attention.add(_ATTENTION[event.name])
        if event.kind == "allocation":
            builders["allocation"].add(_allocator(event, operator, timeline), phase, event.size)
        else:
            builders[event.kind].add(event.name, phase, took_us)
        if event.kind == "copy":
            builders["kernel"].add(event.name, phase, took_us)
    return {kind: builder.table() for kind, builder in builders.items()}, " and ".join(sorted(attention)) or None


def arithmetic(events: Sequence[ProfilerEvent], token_times_ns: Sequence[int]) -> Row:
    """Operations and bytes moved in prefill, then the same for a decoded token. A view moves nothing."""
    builder, given = TableBuilder(len(token_times_ns) - 1), 0
    for event in takewhile(lambda each: each.start_ns <= token_times_ns[-1], events):
        given = event.size if event.kind == "operator" else given
        computes = event.flops or event.kind == "allocation" or (event.kind == "operator" and event.name.endswith("_"))
        if computes:
            builder.add("", int(event.start_ns > token_times_ns[0]), given, calls=event.flops)
            given = 0
    return sums(builder.table())


def _allocator(
    event: ProfilerEvent, operator: ProfilerEvent | None, timeline: Sequence[tuple[int, Function | None]]
) -> str:
    within = operator if operator and event.start_ns <= operator.end_ns else event
    # The middle of the operator, since the two clocks agree only to some microseconds.
    at = bisect_right(timeline, (within.start_ns + within.end_ns) // 2, key=lambda change: change[0])
    owner = timeline[at - 1][1] if at else None
    return " in ".join(filter(None, [within.name.removeprefix("aten::"), str(owner or "")])) or "other"
