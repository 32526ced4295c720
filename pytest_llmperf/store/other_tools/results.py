"""Turns other tools' results, each of one process, into measurements. Only those of the same work are pooled."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from msgspec.structs import replace

from pytest_llmperf.machine.text_files import BadFileError
from pytest_llmperf.records import privacy
from pytest_llmperf.records.formulas import answer_length
from pytest_llmperf.records.limits import MAX_PROCESSES
from pytest_llmperf.records.measurement import Key, Measurement, Problem, Setup
from pytest_llmperf.records.samples import Process
from pytest_llmperf.store.timings import SAME_LENGTH, rounded_length

OTHER = "other"
"""The setting that is a digest of all that have no name of their own."""
_OF_A_RUN_OR_MORE = ("address", "build")
_NO_ANSWER = Problem("no_output", "No request was answered. Look for the errors in the tool's own output.")


@dataclass(frozen=True)
class ImportedResult:
    measurement: Measurement
    """Of one process. Its name says what work was asked for."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """Fit to be shown. Those that tell apart two results of one name become part of it."""
    build: str | None = None
    is_repeatable: bool = True
    """Whether another run asks for the same work."""
    address: str | None = None
    """A digest of the server's."""


def model_name(text: str) -> str:
    """A path keeps its last name, and an address becomes a digest."""
    return PureWindowsPath(privacy.concealed({"model": text})["model"]).name[:100]


def pooled(path: Path, results: Sequence[ImportedResult]) -> Iterator[tuple[Measurement, bool]]:
    """Each measurement, and whether it is repeatable."""
    groups: dict[Key, list[ImportedResult]] = {}
    for result in results:
        groups.setdefault(result.measurement.key, []).append(result)
    for group in groups.values():
        variants: dict[str, list[ImportedResult]] = {}
        for result, variant in zip(group, _variants(group), strict=True):
            variants.setdefault(variant, []).append(result)
        for variant, alike in variants.items():
            yield _measurement(path, alike, variant), alike[0].is_repeatable


def _variants(group: Sequence[ImportedResult]) -> list[str]:
    """For each, as few words as tell it from those that did other work."""
    names = dict.fromkeys(name for each in group for name in each.settings)
    columns = [[f"{name}={each.settings.get(name)}" for each in group] for name in names if name != OTHER]
    if group[0].measurement.kind == "load":
        processes = [each.measurement.processes[0] for each in group]
        columns.append(_about([each.prompt_tokens or 0 for each in processes], "prompt"))
        columns.append(_about([answer_length([each]) for each in processes], "new"))
    columns.append([f"{OTHER}={each.settings.get(OTHER)}" for each in group])
    variants = [""] * len(group)
    for column in columns:
        variants = _finer(variants, column)
    # Ports and builds can change with each run. They split a group only if some runs share one.
    for name in _OF_A_RUN_OR_MORE:
        finer = _finer(variants, [f"{name}={getattr(each, name)}" for each in group])
        is_known = all(getattr(each, name) for each in group)
        variants = finer if is_known and len(set(finer)) < len(group) else variants
    return [variant.removeprefix(", ") for variant in variants]


def _finer(variants: list[str], column: Sequence[str]) -> list[str]:
    finer = [f"{variant}, {word}" for variant, word in zip(variants, column, strict=True)]
    return finer if len(set(finer)) > len(set(variants)) else variants


def _about(lengths: Sequence[float], what: str) -> list[str]:
    known = [length for length in lengths if length]
    if not known or max(known) <= SAME_LENGTH * min(known):
        return [""] * len(lengths)
    return [f"about {rounded_length(length) if length else 0:,} {what} tokens" for length in lengths]


def _measurement(path: Path, alike: Sequence[ImportedResult], variant: str) -> Measurement:
    first = alike[0]
    if len(alike) > MAX_PROCESSES:
        raise BadFileError(path, None, f"past the limit of {MAX_PROCESSES:,} processes of a measurement. Keep fewer.")
    processes: list[Process] = []
    for (process,) in (each.measurement.processes for each in alike):
        processes += [] if process in processes else [process]  # A copy is no further evidence.
    has_failed = any(each.under_load and not each.under_load.answered for each in processes)
    settings = {name: each for name, each in {**first.settings, "build": first.build}.items() if each and name != OTHER}
    level = first.measurement.level
    mixed = [name for name in _OF_A_RUN_OR_MORE if len({getattr(each, name) for each in alike} - {None}) > 1]
    pooling = [f"Each run has another {name}, and all were pooled. To compare them, use two folders." for name in mixed]
    return replace(
        first.measurement,
        name=", ".join(filter(None, (first.measurement.name, variant))) or None,
        level=level and replace(level, curve=variant),
        setup=Setup(first.measurement.id, settings) if settings else None,
        notes=(*dict.fromkeys(note for each in alike for note in each.measurement.notes), *pooling),
        problem=_NO_ANSWER if has_failed else None,
        processes=() if has_failed else tuple(processes),
    )
