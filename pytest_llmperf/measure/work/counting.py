"""The counting pass: a few short generations under profilers, apart from the timed trials."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import pairwise
from time import perf_counter_ns

from msgspec.structs import replace

from pytest_llmperf.measure.work import python_work, tables, torch_events, torch_work, trace_file
from pytest_llmperf.measure.work.python_tracer import Tracer
from pytest_llmperf.records.phases import is_same_count
from pytest_llmperf.records.scrubbing import scrub
from pytest_llmperf.records.work import Totals, Work

__tracebackhide__ = True

RunProfiled = Callable[[Callable[[], None], Callable[[], None]], None]
"""Makes one short generation. It calls its first argument as that starts, and its second at each token."""

_MOST_PASSES = 3
_REPEAT_WITHIN_NS = 0.6e9
# A callable cannot be shortened, so it is followed only so far and then runs on unwatched.
_MOST_TOKENS = 32
_LONGEST_DECODE_NS = 1e9
# Bytes in a baseline, which stay under 10 kB together.
_ROOM = {"modules": 800, "functions": 3400, "operators": 1300, "kernels": 1500, "allocations": 1200}


@dataclass
class _Pass:
    tracer: Tracer | None
    in_threads: bool = False
    start_ns: int = 0
    token_times_ns: list[int] = field(default_factory=list)
    events: list[torch_events.ProfilerEvent] = field(default_factory=list)

    def run(self, run_profiled: RunProfiled, tokens: int) -> "_Pass":
        times, watching = self.token_times_ns, True

        def on_start() -> None:
            self.start_ns = perf_counter_ns()
            if self.tracer:
                self.tracer.start()

        def on_token() -> None:
            nonlocal watching
            if watching:
                times.append(perf_counter_ns())
                watching = len(times) < min(tokens, _MOST_TOKENS) and times[-1] - times[0] < _LONGEST_DECODE_NS
            if self.tracer:
                self.tracer.phase = 1
                if not watching:
                    self.tracer.stop()

        try:
            with _joining(self.tracer) if self.in_threads and self.tracer else nullcontext():
                run_profiled(on_start, on_token)
        finally:
            if self.tracer:
                self.tracer.stop()
        return self


def count(
    run_profiled: RunProfiled, tokens: int, *, on_gpu: bool, in_threads: bool = False
) -> tuple[Work, Callable[[], str]]:
    """The work, and a function that renders the last pass as a trace. `tokens` is how many a generation gives."""
    notes, passes = [], list[_Pass]()
    can_trace, has_torch = Tracer.is_free(), "torch" in sys.modules
    if not can_trace:
        notes.append("Python calls were not counted: another profiler is in use.")
    started_ns = perf_counter_ns()
    while can_trace and len(passes) < _MOST_PASSES and perf_counter_ns() - started_ns < _REPEAT_WITHIN_NS:
        passes.append(_Pass(Tracer(keep_timeline=not has_torch), in_threads).run(run_profiled, tokens))
    work = _python_part(passes) if passes else Work()
    last = passes[-1] if passes else _Pass(None, token_times_ns=[0])
    if has_torch:
        try:
            with torch_events.recording(on_gpu=on_gpu, in_threads=in_threads) as events:
                tracer = Tracer(keep_timeline=True) if can_trace else None
                last = _Pass(tracer, in_threads, events=events).run(run_profiled, tokens)
        except torch_events.ProfilerError as error:
            notes.append(f"Operators and kernels were not counted by torch's profiler: {scrub(str(error))}.")
        work = _with_torch_part(work, last)
        if on_gpu and work.operators and not work.kernels:
            notes.append("GPU kernels were not counted: CUPTI is unavailable, or another profiler holds it.")
    timeline = last.tracer.timeline if last.tracer else []
    return (
        replace(
            work,
            notes=tuple(notes),
            decoded_tokens=max(len(last.token_times_ns) - 1, 0),
            in_threads=in_threads,
            varies=_varies([*passes, *([] if last in passes else [last])]),
        ),
        lambda: trace_file.render(last.start_ns, last.token_times_ns, timeline, last.events),
    )


def _joining(tracer: Tracer) -> AbstractContextManager[None]:
    from pytest_llmperf.backends.pytorch import threads

    return threads.around_modules(lambda _: tracer.join())


def _varies(passes: list[_Pass]) -> bool:
    """Whether the passes made different calls. Of three or more, the first is left out, since it may fill caches."""
    traced = [(each.tracer, len(each.token_times_ns) - 1) for each in passes[len(passes) > 2 :] if each.tracer]
    totals = [tables.sums(python_work.table(*each, str)) for each in traced]
    return not all(is_same_count(one[at], other[at]) for one, other in pairwise(totals) for at in (0, 2))


def _python_part(passes: list[_Pass]) -> Work:
    traced = [(each.tracer, len(each.token_times_ns) - 1) for each in passes if each.tracer]
    functions = tables.least([python_work.table(*each, str) for each in traced])
    modules = tables.least([python_work.table(*each, lambda function: function.module) for each in traced])
    kept, total = tables.shortened(functions, _ROOM["functions"]), tables.sums(functions)
    return Work(
        prefill=Totals(python_calls=total[0], python_us=total[1]),
        decode=Totals(python_calls=total[2], python_us=total[3]),
        modules=tables.shortened(modules, _ROOM["modules"]),
        functions=kept,
        stacks=python_work.stacks(traced),
        details={name: text for name, text in python_work.details(traced[-1][0]).items() if name in kept and text},
    )


def _with_torch_part(work: Work, profiled: _Pass) -> Work:
    timeline = profiled.tracer.timeline if profiled.tracer else []
    seen, attention = torch_work.count(profiled.events, profiled.token_times_ns, timeline)
    if not seen["operator"] and not seen["kernel"]:
        return work

    arithmetic = torch_work.arithmetic(profiled.events, profiled.token_times_ns)
    sums = {kind: tables.sums(table) for kind, table in seen.items()}

    def totals(known: Totals, calls: int, amount: int) -> Totals:
        if seen["operator"]:
            known = replace(known, operators=sums["operator"][calls], operator_us=sums["operator"][amount])
            known = replace(known, allocated_bytes=None if profiled.in_threads else sums["allocation"][amount])
            known = replace(known, flops=arithmetic[calls], moved_bytes=arithmetic[amount])
        if seen["kernel"]:
            known = replace(known, kernels=sums["kernel"][calls], gpu_us=sums["kernel"][amount])
            known = replace(known, syncs=sums["sync"][calls], copies=sums["copy"][calls])
        return known

    listed = {"operators": seen["operator"], "kernels": seen["kernel"], "allocations": seen["allocation"]}
    kept = {name: tables.shortened(table, _ROOM[name]) for name, table in listed.items()}
    prefill, decode = totals(work.prefill, 0, 1), totals(work.decode, 2, 3)
    return replace(work, prefill=prefill, decode=decode, attention=attention, **kept)
