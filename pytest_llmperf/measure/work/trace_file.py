"""A counted pass in the Trace Event format, which Perfetto (ui.perfetto.dev) opens."""

import json
from collections.abc import Sequence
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
    tokens = enumerate(pairwise([start_ns, *token_times_ns]), 1)
    spans = [("token", f"token {number}", start, end) for number, (start, end) in tokens]
    spans += [("python", str(owner), start, end) for (start, owner), (end, _) in pairwise(timeline) if owner]
    spans += [(_SAME_TRACK.get(kind, kind), name, start, end) for start, end, kind, name, *_ in events]
    for track, name, start, end in spans:
        if track in numbers and start_ns <= start <= token_times_ns[-1]:
            times = {"ts": (start - start_ns) / 1e3, "dur": (end - start) / 1e3}
            entries.append({"ph": "X", "name": name, "pid": 1, "tid": numbers[track], **times})
    return json.dumps({"traceEvents": entries}, separators=(",", ":"))
