"""Timings from any harness: JSON Lines, one warm generation a line."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec

from pytest_llmperf.machine.text_files import BadFileError, conflict_line
from pytest_llmperf.records.limits import MAX_NEW_TOKENS, MAX_PROCESSES, MAX_PROMPT_TOKENS, MAX_TRIALS, MAX_WAIT_US
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.samples import Process, Trial, to_waits_us
from pytest_llmperf.store import json_text
from pytest_llmperf.store.documents import FORMAT, newer_format

_EXAMPLE = '{"test": "chat", "process": "a1", "prompt_tokens": 512, "token_times_s": [0.021, 0.039]}'
_LONGEST_S = MAX_WAIT_US / 1e6


class _Timing(msgspec.Struct):
    test: str | int
    process: str | int
    token_times_s: Annotated[list[float], msgspec.Meta(min_length=1, max_length=MAX_NEW_TOKENS)]
    # A float, since pandas writes 512.0 in a column that has a gap.
    prompt_tokens: Annotated[float, msgspec.Meta(ge=0, le=MAX_PROMPT_TOKENS, multiple_of=1)] | None = None
    host_probe_s: Annotated[float, msgspec.Meta(ge=0, le=_LONGEST_S)] | None = None
    format: object = None


def parse(path: Path, lines: Iterable[str]) -> list[Measurement]:
    """Lines may come in any order. A process is known by its name within its test."""
    tests: dict[str, dict[str, tuple[int | None, list[Trial]]]] = {}
    for number, text in enumerate(lines, 1):
        # Files that were joined end to end have a byte-order mark at each seam.
        if text := text.strip().lstrip("\ufeff"):
            line = _parse_line(path, number, text)
            processes = tests.setdefault(str(line.test), {})
            _, trials = processes.setdefault(str(line.process), (int(line.prompt_tokens or 0) or None, []))
            probe_us = round(line.host_probe_s * 1e6) if line.host_probe_s else None
            trials.append(Trial(probe_us=probe_us, waits_us=to_waits_us(line.token_times_s)))
            if len(processes) > MAX_PROCESSES or len(trials) > MAX_TRIALS:
                limit = f"{MAX_PROCESSES:,} processes, each of {MAX_TRIALS:,} lines"
                raise BadFileError(path, number, f"past the limit for a test, which is {limit}. Keep fewer.")
    if not tests:
        raise BadFileError(path, None, f"holds no timings. Each line should be like {_EXAMPLE}")
    return [
        Measurement(
            id=test,
            processes=tuple(Process(prompt_tokens=tokens, trials=tuple(trials)) for tokens, trials in found.values()),
        )
        for test, found in tests.items()
    ]


def _parse_line(path: Path, number: int, text: str) -> _Timing:
    try:
        line = _decode(text)
    except ValueError as error:
        if conflict_line(text):
            raise BadFileError(path, number, "merge-conflict markers. Keep one side of the merge.") from None
        cause = str(error).replace("`$.", "`")[:120]
        if isinstance(error, json.JSONDecodeError):
            cause = f"not valid JSON at column {error.colno}"
        raise BadFileError(path, number, f"{cause}. Each line should be like {_EXAMPLE}") from None
    if type(line.format) is int and line.format > FORMAT:
        raise newer_format(path, number, line.format)
    if problem := _problem_with(line.token_times_s):
        raise BadFileError(path, number, f"{problem}. Give the seconds from the start to each token, in order.")
    return line


def _decode(text: str) -> _Timing:
    if json_text.line_too_deep(text):
        raise ValueError(json_text.TOO_DEEP)
    try:
        return msgspec.json.decode(text, type=_Timing)
    except msgspec.ValidationError:
        raise
    except ValueError:
        # Python writes NaN, which is not JSON. That is harmless in a key that we ignore, and named in one we use.
        return msgspec.convert(json.loads(text), _Timing)


def _problem_with(times: list[float]) -> str | None:
    earlier = 0.0
    for position, time in enumerate(times, 1):
        if not earlier <= time <= _LONGEST_S:
            kind = "NaN" if time != time else f"{time:g}"
            if time < 0:
                return f"token {position} has a negative time, {kind}"
            if time < earlier:
                return f"the times fall at token {position}, from {earlier:g} to {kind}"
            return f"token {position} has the time {kind}, which is no number of seconds within a day"
        earlier = time
    return None
