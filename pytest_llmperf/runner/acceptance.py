"""Choosing measurements from the last runs, and topping them up to a whole baseline."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from pytest_llmperf.machine.turns import turn
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Measurement, label
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner.children.messages import Finished, Invocation, Lost, Progress
from pytest_llmperf.runner.children.rounds import run_rounds
from pytest_llmperf.runner.settings import Settings
from pytest_llmperf.store import last_runs
from pytest_llmperf.store.baseline_file import Baseline
from pytest_llmperf.store.baseline_folder import Store
from pytest_llmperf.store.last_runs import LastRuns
from pytest_llmperf.store.run_file import Run


@dataclass(frozen=True)
class Choice:
    """Outcomes of one run, all of one test or more."""

    run: Run
    outcomes: list[Outcome]


def find_root(start: Path) -> Path:
    for folder in (start, *start.parents):
        if (folder / last_runs.FOLDER).is_dir():
            return folder
    raise InputError(f"There is no run to accept: no {last_runs.FOLDER}/ here or above. Run `pytest --llmperf` first.")


def choose(root: Path, ids: Sequence[str]) -> list[Choice]:
    """With no ids, what regressed in the last run. Each id is taken from the last run that measured it."""
    choices, waiting, taken = [], list(ids), set()
    for run in LastRuns(root):
        if not ids:
            return [Choice(run, regressed)] if (regressed := [o for o in run.tests if o.verdict == "regressed"]) else []
        found = [each for each in run.tests if each.key not in taken and any(_names(id_, each.id) for id_ in waiting)]
        if invalid := next((each for each in found if each.verdict == "invalid"), None):
            raise InputError(f"{label(invalid.key)} is invalid, so it cannot be a baseline. {invalid.message}")
        choices += [Choice(run, found)] if found else []
        taken |= {each.key for each in found}
        if not (waiting := [id_ for id_ in waiting if not any(_names(id_, each.id) for each in found)]):
            return choices
    raise InputError(f"No recent run measured {' or '.join(waiting) or 'anything'}. Run `pytest --llmperf` first.")


def accept(
    choice: Choice, root: Path, reason: str, processes: int, pytest_args: Sequence[str], progress: Callable[[str], None]
) -> Iterator[tuple[Outcome, Path] | Lost]:
    """For each outcome, the file that was written, or why its test could not be run again."""
    store = Store(root / (choice.run.baselines or "baselines"))
    chosen = {outcome.key: outcome for outcome in choice.outcomes}
    short = {outcome.id for outcome in choice.outcomes if len(outcome.measurement.processes) < processes}

    def save(outcome: Outcome) -> tuple[Outcome, Path]:
        packages = choice.run.environments.get(str(outcome.measurement.environment))
        if packages is None or outcome.measurement.machine is None:
            raise InputError(f"The run of {label(outcome.key)} lacks its machine or its packages. Run it again.")
        return outcome, store.save(Baseline.of(outcome.measurement, accepted=reason), packages)

    yield from (save(outcome) for outcome in choice.outcomes if outcome.id not in short)
    # A test is run whole, so its other measurements come along. They are not written.
    earlier = [outcome.measurement for outcome in choice.run.tests if outcome.id in short]
    for event in _top_up(earlier, root, store, processes, pytest_args, progress):
        if isinstance(event, Lost):
            yield event
        else:
            topped_up = [outcome for outcome in event.measured.outcomes if outcome.key in chosen]
            yield from map(save, topped_up) if event.passed and topped_up else [Lost(event.id, event.failure)]


def _top_up(
    earlier: Sequence[Measurement],
    root: Path,
    store: Store,
    processes: int,
    pytest_args: Sequence[str],
    progress: Callable[[str], None],
) -> Iterator[Finished | Lost]:
    if not earlier:
        return
    tests = {each.id: str(root / each.id.partition("::")[0]) for each in earlier}
    machine = earlier[0].machine.name if earlier[0].machine else None
    settings = Settings(
        mode="accept", root=str(root), baselines=str(store.folder), machine=machine, processes=processes
    )
    args = (f"--rootdir={root}", "--tb=short", *pytest_args, *dict.fromkeys(tests.values()))
    invocation = Invocation(args, str(Path.cwd()), tuple(sys.path))
    with turn(progress), closing(run_rounds(invocation, settings, tests, earlier)) as events:
        for event in events:
            if isinstance(event, Progress):
                progress(event.text)
            elif isinstance(event, Finished | Lost):
                yield event


def _names(given: str, test_id: str) -> bool:
    """As on pytest's command line: a folder, a file, a class, or a function with all of its parameters."""
    given = given.removeprefix("./").rstrip("/")
    return test_id == given or test_id.startswith((f"{given}/", f"{given}::", f"{given}["))
