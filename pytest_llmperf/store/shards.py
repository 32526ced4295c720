"""Several run files as one: the shards of a CI matrix, or the same measurements again and again."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from pytest_llmperf.machine.text_files import shown
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Key, Measurement, label
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.store import names
from pytest_llmperf.store.run_file import Run

Slot = tuple[Key, str | None]
"""A measurement on one machine: what a baseline file is kept for."""


def slot(measurement: Measurement) -> Slot:
    return measurement.key, names.machine_folder(measurement.machine) if measurement.machine else None


def oldest_first(runs: Iterable[Run]) -> list[Run]:
    """A copy of a run counts once. Runs stay as they were given unless each says when it finished."""
    distinct: list[Run] = []
    for run in runs:
        if run not in distinct:
            distinct.append(run)
    return sorted(distinct, key=lambda run: str(run.finished)) if all(run.finished for run in distinct) else distinct


def latest(runs: Sequence[Run]) -> Run:
    """One run that holds the last outcome of each measurement on each machine."""
    outcomes = {slot(outcome.measurement): outcome for run in runs for outcome in run.tests}
    folders = {run.baselines for run in runs}
    return Run(
        tests=tuple(outcomes.values()),
        environments={digest: packages for run in runs for digest, packages in run.environments.items()},
        baselines=folders.pop() if len(folders) == 1 else None,
        finished=max((run.finished for run in runs if run.finished), default=None),
        failed=tuple(dict.fromkeys(each for run in runs for each in run.failed)),
    )


def merge(shards: Mapping[Path, Run]) -> Run:
    """Refuses to choose between two outcomes of one measurement."""
    seen: dict[Slot, tuple[Path, Outcome]] = {}
    for path, run in shards.items():
        for outcome in run.tests:
            first_path, first = seen.setdefault(slot(outcome.measurement), (path, outcome))
            if first != outcome:
                raise InputError(
                    f"{shown(first_path)} and {shown(path)} both hold {label(outcome.key)!r} for one machine, so "
                    "merging would lose one. Leave a file out, or give each job its own --llmperf-machine=NAME."
                )
    return latest(list(shards.values()))
