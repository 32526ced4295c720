"""One side of `llmperf compare`, from whichever kind of file holds it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from pytest_llmperf.machine.text_files import BadFileError, read_text
from pytest_llmperf.records.measurement import Key, Measurement, Packages
from pytest_llmperf.store import baseline_file, curve_file, documents, json_text, run_file, timings
from pytest_llmperf.store.baseline_folder import Store

_TITLE_LINES = 20
_ADVICE = "Restore it or write it again. Timings take one JSON object a line."
_NEITHER = "neither JSON nor a curve. A curve needs a heading with the columns depth and tokens_per_second."


@dataclass(frozen=True)
class InputFile:
    measurements: list[Measurement]
    environments: dict[str, Packages] = field(default_factory=dict)
    tolerances: dict[Key, dict[str, float]] = field(default_factory=dict)
    process_names: dict[Key, tuple[str, ...]] = field(default_factory=dict)
    """For timings with turns. The turns in a run file were taken with another partner, and pair with nothing."""
    is_baseline: bool = False


def read(path: Path) -> InputFile:
    """A run file, a baseline file, JSON Lines or a curve, told apart by content."""
    text = read_text(path)
    blank_lines = text.count("\n", 0, len(text) - len(text.lstrip()))
    head = list(islice(_lines(text), blank_lines, blank_lines + _TITLE_LINES + 1)) or [""]
    if _starts_a_document(head[0]):
        return _of_document(path, text)
    if not head[0].lstrip().startswith("{") and any(map(curve_file.is_heading, head)):
        return InputFile([curve_file.parse(path, _lines(text))])
    if head[0].strip() and not any(line.lstrip().startswith(("{", "[")) for line in head):
        raise BadFileError(path, blank_lines + 1, _NEITHER)
    measurements, process_names = timings.parse(path, _lines(text))
    return InputFile(measurements, process_names=process_names)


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
        return InputFile([outcome.measurement for outcome in run.tests], run.environments, tolerances)
    baseline = documents.convert(path, text, document, baseline_file.Baseline, baseline_file.ADVICE)
    packages = Store(path.resolve().parent.parent).packages(baseline.environment)
    return InputFile([baseline], {str(baseline.environment): packages} if packages else {}, is_baseline=True)
