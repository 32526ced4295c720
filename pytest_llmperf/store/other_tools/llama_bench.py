"""llama-bench's rows, from any of its outputs but SQL. tg is a sweep, pp a stream's first token, and pg a call."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from pytest_llmperf.machine.text_files import BadFileError
from pytest_llmperf.records import privacy
from pytest_llmperf.records.limits import MAX_NEW_TOKENS, MAX_TRIALS, MAX_WAIT_US
from pytest_llmperf.records.measurement import Kind, Measurement
from pytest_llmperf.records.samples import Process, PromptTokens, Trial
from pytest_llmperf.store.curve_file import even_window
from pytest_llmperf.store.other_tools import deployments, json_values, llama_bench_tables
from pytest_llmperf.store.other_tools.json_values import Figure
from pytest_llmperf.store.other_tools.results import OTHER, ImportedResult, model_name

_TOOL = "llama-bench"
_NOTE = "The file cannot show: a stall within a repetition, the time to sample, the state of the machine."
_Speed = Annotated[float, Meta(ge=1e-3, le=1e7)]
_SETTINGS = (
    "n_threads n_gpu_layers n_cpu_moe n_batch n_ubatch flash_attn type_k type_v split_mode main_gpu use_mmap".split()  # noqa: SIM905
)
_NO_SETTINGS = re.compile(r"build_.*|test_time|model_(size|n_params)|(avg|stddev|samples)_..|n_(prompt|gen|depth)")
_MOST_TOKENS = 10 * MAX_NEW_TOKENS


class _Row(Struct):
    n_prompt: PromptTokens
    n_gen: Annotated[int, Meta(ge=0, le=MAX_NEW_TOKENS)]
    avg_ts: _Speed
    stddev_ts: Figure = 0
    n_depth: PromptTokens = 0
    samples_ts: Annotated[tuple[_Speed, ...], Meta(max_length=MAX_TRIALS)] = ()

    @property
    def kind(self) -> Kind:
        return "sweep" if not self.n_prompt else "call" if self.n_gen else "stream"

    @property
    def name(self) -> str:
        """As llama-bench has it, except that a sweep holds all of its depths."""
        parts = (f"{part}{count}" for part, count in (("pp", self.n_prompt), ("tg", self.n_gen)) if count)
        return "+".join(parts) + (f" @ d{self.n_depth}" if self.n_depth and self.n_prompt else "")

    @property
    def speeds(self) -> tuple[float, ...]:
        """Where the repetitions are not listed, three with their mean and their standard deviation."""
        spread = min(self.stddev_ts, 0.9 * self.avg_ts)
        return self.samples_ts or tuple(self.avg_ts + side * spread for side in ((-1, 0, 1) if spread else (0,)))


def of_json(path: Path, text: str) -> list[ImportedResult]:
    return _results(path, json_values.read(path, text, dict[str, Any], _TOOL))


def of_table(path: Path, text: str) -> list[ImportedResult]:
    """Empty if the text holds none."""
    return _results(path, llama_bench_tables.rows(path, text))


def _results(path: Path, rows: Iterable[tuple[int, Mapping[str, Any]]]) -> list[ImportedResult]:
    """A row that comes again is from a run that was appended, and so from another process."""
    processes: dict[object, tuple[_Row, Mapping[str, Any], list[Trial]]] = {}
    seen, tokens = Counter[object](), 0
    for number, (line, fields) in enumerate(rows, 1):
        row = _row(path, line, number, fields)
        if (tokens := tokens + row.n_gen * len(row.speeds)) > _MOST_TOKENS:
            raise BadFileError(path, line, f"past the limit of {_MOST_TOKENS:,} new tokens in a file. Split it.")
        work = (row.name, *_settings(fields).items())
        seen[work, row.n_depth] += 1
        trials = processes.setdefault((work, seen[work, row.n_depth]), (row, fields, []))[2]
        trials += [_trial(row, speed) for speed in row.speeds]
    return [_result(*each) for each in processes.values()]


def _row(path: Path, line: int, number: int, fields: Mapping[str, Any]) -> _Row:
    try:
        row = msgspec.convert(fields, _Row, strict=False)
    except msgspec.ValidationError as error:
        problem = str(error).replace("`$.", "`")
    else:
        if 0 < (row.n_prompt + row.n_gen) / min(row.speeds) <= MAX_WAIT_US / 1e6:
            return row
        problem = "a test has no tokens, or took over a day"
    raise BadFileError(path, line, f"{problem}. Correct or remove row {number}, or run llama-bench again.")


def _trial(row: _Row, speed: float) -> Trial:
    if row.kind == "sweep":
        return even_window(row.n_depth, max(row.n_gen, 2), speed)
    return Trial(waits_us=(round(1e6 * (row.n_prompt + row.n_gen) / speed),))


def _result(row: _Row, fields: Mapping[str, Any], trials: list[Trial]) -> ImportedResult:
    process = Process(
        prompt_tokens=row.n_prompt or None,
        items=row.n_prompt + row.n_gen if row.kind == "call" else None,
        trials=tuple(sorted(trials, key=lambda trial: trial.depth or 0)),
    )
    build = re.fullmatch("[0-9a-f]{7,40}", str(fields.get("build_commit")))
    measurement = Measurement(id=_TOOL, name=row.name, kind=row.kind, notes=(_NOTE,), processes=(process,))
    return ImportedResult(measurement, _settings(fields), build[0] if build else None)


def _settings(fields: Mapping[str, Any]) -> dict[str, str]:
    """The same in each output. Whatever has no name here is still told apart, by a digest."""
    rest = {
        name: str(int(value) if isinstance(value, bool) else value)
        for name, value in fields.items()
        if not _NO_SETTINGS.fullmatch(name)
    }
    models = {name: rest.pop(key, "") for name, key in (("model", "model_type"), ("file", "model_filename"))}
    settings = {name: model_name(text) for name, text in models.items() if text}
    for name in filter(rest.__contains__, _SETTINGS):
        settings[name] = deployments.shown(rest.pop(name))
    return settings | {OTHER: privacy.digest(rest)}
