"""A run's file: each verdict, and all that is needed to judge it again."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec.structs import replace

from pytest_llmperf.machine.text_files import BadFileError, read_text, write_atomically
from pytest_llmperf.records.measurement import Packages
from pytest_llmperf.records.metrics import METRICS, gates, resolve_tolerances
from pytest_llmperf.records.samples import Record
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.store import documents, json_text

_T = TypeVar("_T")
_ADVICE = "A run file comes from --llmperf-json=PATH, or for timings from `llmperf compare --json=PATH`."


class Run(Record, frozen=True):
    tests: tuple[Outcome, ...]
    environments: dict[str, Packages] = {}
    """By the digest that a measurement names."""
    baselines: Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*$")] | None = None
    """The folder that it was judged against, relative to pytest's rootdir."""
    finished: str | None = None
    """ISO 8601, in UTC."""
    on_hosts: bool = False
    """It was measured through `--tx`."""
    failed: tuple[str, ...] = ()
    """The tests that failed, for a verdict or for anything else."""


def read(path: Path, advice: str = _ADVICE) -> Run:
    return parse(path, read_text(path), advice)


def parse(path: Path, text: str, advice: str = _ADVICE) -> Run:
    return convert(path, text, documents.load(path, text, advice), advice)


def convert(path: Path, text: str, document: dict[str, Any], advice: str) -> Run:
    if "tests" not in document and "processes" in document:
        raise BadFileError(path, None, f"a baseline, where a run file is needed. {_ADVICE}")
    run = documents.convert(path, text, document, Run, advice)
    for index, outcome in enumerate(run.tests):
        if problem := _contradiction(outcome):
            raise BadFileError(path, json_text.line_of(text, f".tests[{index}]"), f"this entry {problem}. {advice}")
    return replace(run, tests=tuple(map(_with_our_metrics, run.tests)))


def write(path: Path, run: Run) -> None:
    rest = msgspec.to_builtins(replace(run, tests=()))
    del rest["tests"]
    write_atomically(path, documents.render_in_parts("tests", map(_entry, run.tests), rest))


def _entry(outcome: Outcome) -> dict[str, Any]:
    entry: dict[str, Any] = msgspec.to_builtins(outcome)
    if outcome.paired is None:
        del entry["paired"]
    return entry


def _contradiction(outcome: Outcome) -> str | None:
    """What no run writes, and every report relies on."""
    if outcome.key != outcome.measurement.key:
        return "holds the measurement of another test"
    if not outcome.measurement.processes and (outcome.verdict not in ("invalid", "unaffected") or outcome.metrics):
        return "has figures or a verdict, but no times"
    if any(
        place >= len(outcome.measurement.prompts) for each in outcome.slower_prompts.values() for place in each.places
    ):
        return "is slower on a prompt that it does not have"
    if curve := outcome.curve:
        if any(earlier[0] >= later[0] for earlier, later in pairwise(curve.points)):
            return "has a curve whose depths do not rise"
        compared = [depth for depth, new, old in curve.points if new and old]
        if curve.worse and not any(curve.worse[0] <= depth <= curve.worse[1] for depth in compared):
            return "has a curve that is worse where it has no points"
    return None


def _with_our_metrics(outcome: Outcome) -> Outcome:
    """An earlier or a later release may know other metrics than this one."""
    return replace(
        outcome,
        metrics=_known(outcome.metrics),
        ratios=_known(outcome.ratios),
        tolerances=gates(outcome.measurement, resolve_tolerances()) | _known(outcome.tolerances),
    )


def _known(by_metric: Mapping[str, _T]) -> dict[str, _T]:
    return {metric: each for metric, each in by_metric.items() if metric in METRICS}
