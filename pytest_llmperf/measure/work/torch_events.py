"""What torch's profiler saw, as plain events on the clock of `perf_counter_ns`."""

import math
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter_ns
from typing import Any, Literal, NamedTuple

# The profiler has a clock of its own. Marks of this name, before and after, tie it to ours.
_MARK = "llmperf mark"
_MARKS = 4
_BYTES = {
    "c10::BFloat16": 2,
    "c10::Half": 2,
    "double": 8,
    "long int": 8,
    "bool": 1,
    "signed char": 1,
    "unsigned char": 1,
}
_FUSED_ATTENTION = re.compile(r"aten::_scaled_dot_product_(flash|efficient|cudnn)_attention(_for_cpu)?")

EventKind = Literal["operator", "inner operator", "allocation", "kernel", "copy", "sync"]


class ProfilerEvent(NamedTuple):
    start_ns: int
    end_ns: int
    kind: EventKind
    name: str
    size: int = 0
    """The bytes allocated, or given to an operator."""
    flops: int = 0


class ProfilerError(Exception):
    """Why there are no events."""


@contextmanager
def recording(*, on_gpu: bool, in_threads: bool = False) -> Iterator[list[ProfilerEvent]]:
    """The list is filled on leaving, in order of time. torch must already be imported.

    `in_threads` it sees the operators of every thread, and no allocations.
    """
    torch = sys.modules["torch"]
    if torch.autograd._profiler_enabled():
        raise ProfilerError("it is already in use")
    kinds = torch.profiler.ProfilerActivity
    activities = [kinds.CPU, *([kinds.CUDA] if on_gpu else [])]
    try:
        more = (
            {"experimental_config": torch._C._profiler._ExperimentalConfig(profile_all_threads=True)}
            if in_threads
            else {}
        )
    except TypeError:
        raise ProfilerError("before torch 2.9 it sees no other thread") from None
    profiler = torch.profiler.profile(
        activities=activities, profile_memory=True, record_shapes=True, with_flops=True, **more
    )
    events: list[ProfilerEvent] = []
    _attempt(profiler.start)
    try:
        marks = _marks(torch)
        yield events
        marks += _marks(torch)
    finally:
        _attempt(profiler.stop)
    # The raw events: building the profiler's own tables takes many times as long as the generation.
    _attempt(lambda: events.extend(_convert(profiler.profiler.kineto_results.events(), marks, on_gpu)))


def _attempt(step: Callable[[], object]) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            step()
    except (RuntimeError, AttributeError, AssertionError, IndexError) as error:
        raise ProfilerError(f"it failed with {type(error).__name__}") from error


def _marks(torch: Any) -> list[int]:
    """Makes several marks, since the first ones are slow."""
    times = []
    for _ in range(_MARKS):
        with torch.autograd.profiler.record_function(_MARK):
            times.append(perf_counter_ns())
    return times


def _convert(raw: list[Any], marks: list[int], on_gpu: bool) -> list[ProfilerEvent]:
    found, their_marks = [], []
    for event in raw:
        name, start, on_host = event.name(), event.start_ns(), event.device_type().name == "CPU"
        if name == _MARK:
            their_marks += [start + event.duration_ns() // 2] * on_host
        elif name == "[memory]":
            if event.nbytes() > 0 and on_host != on_gpu:
                found.append(ProfilerEvent(start, start, "allocation", "", event.nbytes()))
        elif kind := _kind(name, on_host):
            name = name if on_host else _kernel_name(name)
            found.append(ProfilerEvent(start, start + event.duration_ns(), kind, name, *_amounts(event, name, kind)))
    their_marks.sort()
    first, our_first = their_marks[_MARKS - 1], marks[_MARKS - 1]
    rate = (marks[-1] - our_first) / (their_marks[-1] - first)
    events, busy_until = [], 0
    for start, end, kind, name, *amounts in sorted(found, key=lambda each: (each.start_ns, -each.end_ns)):
        nested = kind == "operator" and start < busy_until
        busy_until = end if kind == "operator" and not nested else busy_until
        start, end = (our_first + round((time - first) * rate) for time in (start, end))
        if start > our_first:
            events.append(ProfilerEvent(start, end, "inner operator" if nested else kind, name, *amounts))
    return events


def _amounts(event: Any, name: str, kind: EventKind) -> tuple[int, int]:
    """The bytes of an operator's inputs, and its arithmetic. torch counts none for attention."""
    if kind != "operator":
        return 0, 0
    shapes = event.shapes()
    size = sum(math.prod(shape) * _BYTES.get(of, 4) for shape, of in zip(shapes, event.dtypes(), strict=False) if shape)
    if _FUSED_ATTENTION.fullmatch(name) and len(shapes) > 1 and len(shapes[1]) > 1:
        return size, 4 * math.prod(shapes[0]) * shapes[1][-2]
    return size, event.flops()


def _kind(name: str, on_host: bool) -> EventKind | None:
    if on_host:
        return "operator" if "::" in name else "sync" if name.startswith("cu") and "Synchronize" in name else None
    return "copy" if name.startswith(("Memcpy HtoD", "Memcpy DtoH")) else "kernel"


def _kernel_name(signature: str) -> str:
    """Without namespaces, template arguments and parameters, which run to a thousand characters."""
    plain = signature.removeprefix("void ").replace("(anonymous namespace)::", "")
    name = re.split(r"[<(]", plain, maxsplit=1)[0].rpartition("::")[2].strip()
    # All of torch's elementwise work, and all of CUTLASS, shares a few names. The argument says what is done.
    what = re.search(r"\w*(Functor|_kernel_cuda|cutlass_\d)\w*", plain[len(name) :])
    return f"{name}<{what[0]}>" if what else name
