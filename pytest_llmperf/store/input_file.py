"""One side of `llmperf compare`, from whichever kind of file or folder holds it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NoReturn

from pytest_llmperf.machine.text_files import BadFileError, read_text
from pytest_llmperf.records.measurement import Key, Measurement, Packages
from pytest_llmperf.store import (
    baseline_file,
    curve_file,
    documents,
    input_folder,
    json_text,
    other_tools,
    run_file,
    timings,
)
from pytest_llmperf.store.baseline_folder import Store
from pytest_llmperf.store.other_tools.results import ImportedResult, pooled

_TITLE_LINES = 20
_ADVICE = "Restore it or write it again. Timings take one JSON object a line."
_NEITHER = (
    "neither JSON, nor a curve, nor what llama-bench or exllamav2 prints. "
    "A curve needs a heading with the columns depth and tokens_per_second."
)
_IN_FOLDERS = "A folder takes curves, and results of `vllm bench serve`, guidellm, aiperf, llama-bench or exllamav2."


@dataclass(frozen=True)
class InputFile:
    measurements: list[Measurement]
    environments: dict[str, Packages] = field(default_factory=dict)
    tolerances: dict[Key, dict[str, float]] = field(default_factory=dict)
    process_names: dict[Key, tuple[str, ...]] = field(default_factory=dict)
    """For timings with turns. The turns in a run file were taken with another partner, and pair with nothing."""
    is_baseline: bool = False
    takes_a_folder: bool = False
    one_off: set[Key] = field(default_factory=set)
    """The measurements that no other run repeats, such as the rates that a guidellm sweep chose."""


def read(path: Path) -> InputFile:
    """A run file, a baseline file, JSON Lines, a curve or another tool's result, told apart by content."""
    if path.is_dir():
        return _of_folder(path)
    text = read_text(path)
    if results := _results(path, text):
        return _pooled(path, results)
    blank_lines, head = _head(text)
    if _starts_a_document(head[0]):
        return _of_document(path, text)
    if head[0].strip() and not any(line.lstrip().startswith(("{", "[")) for line in head):
        raise BadFileError(path, blank_lines + 1, _NEITHER)
    measurements, process_names = timings.parse(path, _lines(text))
    return InputFile(measurements, process_names=process_names)


def read_run(path: Path) -> run_file.Run | InputFile:
    """A run with its verdicts, or results that nobody has judged."""
    if path.is_dir():
        return _of_folder(path)
    text = read_text(path)
    return _pooled(path, results) if (results := _results(path, text)) else run_file.parse(path, text)


def _of_folder(folder: Path) -> InputFile:
    results: list[ImportedResult] = []
    for path in input_folder.files(folder):
        text = read_text(path)
        if path.suffix in input_folder.DATA:
            results += _results(path, text) or _refuse_in_folder(path)
        else:
            with suppress(other_tools.UnreadFileError):
                results += _results(path, text) or ()
    if not results:
        raise BadFileError(folder, None, f"a folder with no results in it. {_IN_FOLDERS}")
    return _pooled(folder, results)


def _refuse_in_folder(path: Path) -> NoReturn:
    raise BadFileError(path, None, f"not the result of a single run. {_IN_FOLDERS} Move it out, or give it alone.")


def _results(path: Path, text: str) -> list[ImportedResult] | None:
    """Of a file that holds single processes."""
    head = _head(text)[1]
    if not head[0].lstrip().startswith("{"):
        if any(map(curve_file.is_heading, head)):
            return [ImportedResult(curve_file.parse(path, _lines(text)))]
        if curve_file.is_log(text):
            return [ImportedResult(curve_file.parse_log(path, _lines(text)))]
    return other_tools.read(path, text)


def _pooled(path: Path, results: list[ImportedResult]) -> InputFile:
    found = list(pooled(path, results))
    one_off = {each.key for each, is_repeatable in found if not is_repeatable}
    return InputFile([each for each, _ in found], takes_a_folder=True, one_off=one_off)


def _head(text: str) -> tuple[int, list[str]]:
    """How many blank lines come first, and the lines after those."""
    blank_lines = text.count("\n", 0, len(text) - len(text.lstrip()))
    return blank_lines, list(islice(_lines(text), blank_lines, blank_lines + _TITLE_LINES + 1)) or [""]


def _lines(text: str) -> Iterator[str]:
    return (line[0] for line in re.finditer(r"(?m)^.*", text))


def _starts_a_document(line: str) -> bool:
    if not line.lstrip().startswith("{"):
        return False
    with suppress(ValueError):
        if not json_text.line_too_deep(line):
            first = json.loads(line)
            return "format" in first and "test" not in first
    return '"token_times_s"' not in line and '"test"' not in line


def _of_document(path: Path, text: str) -> InputFile:
    document = documents.load(path, text, _ADVICE)
    if "tests" in document or "id" not in document:
        run = run_file.convert(path, text, document, _ADVICE)
        tolerances = {outcome.key: outcome.tolerances for outcome in run.tests}
        return InputFile(
            [each.measurement for each in run.tests if each.verdict != "unaffected"], run.environments, tolerances
        )
    baseline = documents.convert(path, text, document, baseline_file.Baseline, baseline_file.ADVICE)
    packages = Store(path.resolve().parent.parent).packages(baseline.environment)
    return InputFile([baseline], {str(baseline.environment): packages} if packages else {}, is_baseline=True)
