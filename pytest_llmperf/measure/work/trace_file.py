"""A counted pass in the Trace Event format, which Perfetto (ui.perfetto.dev) opens."""

import json
from collections.abc import Iterator, Sequence
from itertools import pairwise

from pytest_llmperf.measure.work.python_tracer import Function
from pytest_llmperf.measure.work.torch_events import ProfilerEvent

_TRACKS = {"token": "Tokens", "python": "Python", "operator": "Operators", "sync": "Waits for the GPU", "kernel": "GPU"}
_SAME_TRACK = {"inner operator": "operator", "copy": "kernel"}


def render(
    start_ns: int,
    token_times_ns: Sequence[int],
    timeline: Sequence[tuple[int, Function | None]],
    events: Sequence[ProfilerEvent],
) -> str:
    numbers = {track: number for number, track in enumerate(_TRACKS, 1)}
    entries: list[dict[str, object]] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": numbers[track], "args": {"name": title}}
        for track, title in _TRACKS.items()
    ]
    for track, name, start, end in _spans(start_ns, token_times_ns, timeline, events):
        if start_ns <= start <= token_times_ns[-1]:
            times = {"ts": (start - start_ns) / 1e3, "dur": (end - start) / 1e3}
            entries.append({"ph": "X", "name": name, "pid": 1, "tid": numbers[track], **times})
    return json.dumps({"traceEvents": entries}, separators=(",", ":"))


def _spans(
    start_ns: int,
    token_times_ns: Sequence[int],
    timeline: Sequence[tuple[int, Function | None]],
    events: Sequence[ProfilerEvent],
) -> Iterator[tuple[str, str, int, int]]:
    for number, (start, end) in enumerate(pairwise([start_ns, *token_times_ns]), 1):
        yield "token", f"token {number}", start, end
    for (start, owner), (end, _) in pairwise(timeline):
        if owner:
            yield "python", str(owner), start, end
    for event in events:
        if event.kind != "allocation":
            yield _SAME_TRACK.get(event.kind, event.kind), event.name, event.start_ns, event.end_ns
