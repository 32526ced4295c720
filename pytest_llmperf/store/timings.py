"""Timings from any harness: JSON Lines, one warm generation a line."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from statistics import median_low
from typing import Annotated

import msgspec

from pytest_llmperf.machine.text_files import BadFileError, conflict_line
from pytest_llmperf.records.limits import MAX_NEW_TOKENS, MAX_PROCESSES, MAX_PROMPT_TOKENS, MAX_TRIALS, MAX_WAIT_US
from pytest_llmperf.records.measurement import Key, Measurement
from pytest_llmperf.records.samples import Process, Seconds, Trial, to_waits_us
from pytest_llmperf.store import json_text
from pytest_llmperf.store.documents import FORMAT, newer_format

_EXAMPLE = '{"test": "chat", "process": "a1", "prompt_tokens": 512, "token_times_s": [0.021, 0.039]}'
_LONGEST_S = MAX_WAIT_US / 1e6
SAME_LENGTH = 1.25
_Lines = list[tuple[int, Trial]]
"""Each with its prompt's tokens, or 0."""


class _TimingLine(msgspec.Struct):
    test: str | int
    process: str | int
    token_times_s: Annotated[list[float], msgspec.Meta(min_length=1, max_length=MAX_NEW_TOKENS)]
    # A float, since pandas writes 512.0 in a column that has a gap.
    prompt_tokens: Annotated[float, msgspec.Meta(ge=0, le=MAX_PROMPT_TOKENS, multiple_of=1)] | None = None
    host_probe_s: Annotated[float, msgspec.Meta(ge=0, le=_LONGEST_S)] | None = None
    turn: Annotated[float, msgspec.Meta(ge=0, le=2**53, multiple_of=1)] | None = None
    # Summed over threads, so they can be longer than the generation.
    cpu_s: Seconds | None = None
    queued_s: Seconds | None = None
    format: object = None


def parse(path: Path, lines: Iterable[str]) -> tuple[list[Measurement], dict[Key, tuple[str, ...]]]:
    """The measurements, and for each one with turns the names of its processes.

    Lines may come in any order. A process is known by its name within its test.
    """
    tests: dict[str, dict[str, _Lines]] = {}
    has_turns: dict[str, bool] = {}
    turns: set[tuple[str, str, int]] = set()
    for number, text in enumerate(lines, 1):
        # Files that were joined end to end have a byte-order mark at each seam.
        if text := text.strip().lstrip("\ufeff"):
            line = _parse_line(path, number, text)
            test, process, trial = str(line.test), str(line.process), _trial(line)
            if has_turns.setdefault(test, trial.turn is not None) != (trial.turn is not None):
                raise BadFileError(
                    path, number, "only some lines of this test have a turn. Give it on all, or on none."
                )
            if trial.turn is not None:
                if (test, process, trial.turn) in turns:
                    raise BadFileError(
                        path, number, f"this process has turn {trial.turn} twice. Number each turn once."
                    )
                turns.add((test, process, trial.turn))
            processes = tests.setdefault(test, {})
            trials = processes.setdefault(process, [])
            trials.append((int(line.prompt_tokens or 0), trial))
            if len(processes) > MAX_PROCESSES or len(trials) > MAX_TRIALS:
                limit = f"{MAX_PROCESSES:,} processes, each of {MAX_TRIALS:,} lines"
                raise BadFileError(path, number, f"past the limit for a test, which is {limit}. Keep fewer.")
    if not tests:
        raise BadFileError(path, None, f"holds no timings. Each line should be like {_EXAMPLE}")
    parts = {(test, name): part for test, found in tests.items() for name, part in _by_length(found).items()}
    measurements = [
        Measurement(id=test, name=name, processes=tuple(map(_process, part.values())))
        for (test, name), part in parts.items()
    ]
    return measurements, {key: tuple(part) for key, part in parts.items() if has_turns[key[0]]}


def _by_length(processes: dict[str, _Lines]) -> dict[str | None, dict[str, _Lines]]:
    """Prompts of unlike lengths are measurements of their own, or the median would hide the rarer ones."""
    lengths = {tokens for lines in processes.values() for tokens, _ in lines} - {0}
    if not lengths or max(lengths) <= SAME_LENGTH * min(lengths):
        return {None: processes}
    parts: dict[str | None, dict[str, _Lines]] = {}
    for process, lines in processes.items():
        for tokens, trial in lines:
            name = f"about {rounded_length(tokens):,} prompt tokens" if tokens else None
            parts.setdefault(name, {}).setdefault(process, []).append((tokens, trial))
    return parts


def rounded_length(tokens: float) -> int:
    """To a power of the square root of two."""
    return round(math.pow(2, round(2 * math.log2(tokens)) / 2))


def _trial(line: _TimingLine) -> Trial:
    return Trial(
        turn=None if line.turn is None else int(line.turn),
        probe_us=round(line.host_probe_s * 1e6) if line.host_probe_s else None,
        cpu_us=None if line.cpu_s is None else round(line.cpu_s * 1e6),
        queued_us=None if line.queued_s is None else round(line.queued_s * 1e6),
        waits_us=to_waits_us(line.token_times_s),
    )


def _process(lines: _Lines) -> Process:
    trials = sorted((trial for _, trial in lines), key=lambda trial: trial.turn or 0)
    return Process(
        prompt_tokens=median_low([tokens for tokens, _ in lines if tokens] or [0]) or None, trials=tuple(trials)
    )


def _parse_line(path: Path, number: int, text: str) -> _TimingLine:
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


def _decode(text: str) -> _TimingLine:
    if json_text.line_too_deep(text):
        raise ValueError(json_text.TOO_DEEP)
    try:
        return msgspec.json.decode(text, type=_TimingLine)
    except msgspec.ValidationError:
        raise
    except ValueError:
        # Python writes NaN, which is not JSON. That is harmless in a key that we ignore, and named in one we use.
        return msgspec.convert(json.loads(text), _TimingLine)


def _problem_with(times: list[float]) -> str | None:
    earlier = 0.0
    for position, time in enumerate(times, 1):
        if not earlier <= time <= _LONGEST_S:
            kind = "NaN" if time != time else f"{time:g}"
            if time < 0:
                return f"token {position} has a negative time, {kind}"
            if time < earlier:
                return f"the times fall at token {position}, from {earlier:g} to {kind}"
            return f"token {position} has the time {kind}, which is not a number of seconds within a day"
        earlier = time
    return None
