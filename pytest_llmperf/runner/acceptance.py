"""Choosing measurements from the last runs, and topping them up to a whole baseline."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.machine import device_lock
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import label
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner.assignments import ending_as_on_ctrl_c, only_progress
from pytest_llmperf.runner.goals import Recording, Update
from pytest_llmperf.runner.loop import Loop, survey
from pytest_llmperf.runner.messages import Finished, Job
from pytest_llmperf.runner.series import OTHER_PLACE, Series
from pytest_llmperf.runner.sides import Side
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


class _TopUp(Update):
    wants_count = Recording.wants_count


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
    choice: Choice,
    root: Path,
    reason: str,
    processes: int | None,
    pytest_args: Sequence[str],
    progress: Callable[[str], None],
) -> Iterator[tuple[Outcome, Path] | Finished]:
    """For each outcome, the file that was written, or its test, if that could not be run again."""
    store, side = Store(root / (choice.run.baselines or "baselines")), Side(Environment.current())
    # Times from pairs are those of a process that had to share its caches.
    run = [each for each in choice.run.tests if not each.paired]
    has = {each.key: len(each.measurement.processes) for each in run}
    chosen = {outcome.key: outcome for outcome in choice.outcomes}

    def save(outcome: Outcome) -> tuple[Outcome, Path]:
        packages = choice.run.environments.get(str(outcome.measurement.environment))
        if packages is None or outcome.measurement.machine is None:
            raise InputError(f"The run of {label(outcome.key)} lacks its machine or its packages. Run it again.")
        return outcome, store.save(Baseline.of(outcome.measurement, accepted=reason), packages)

    machine = choice.outcomes[0].measurement.machine
    files = dict.fromkeys(root / outcome.id.partition("::")[0] for outcome in choice.outcomes)
    named = [f"--llmperf-machine={machine.name}"] if machine and machine.name else []
    job = Job((f"--rootdir={root}", *named, *pytest_args, *(str(file) for file in files if file.exists())))
    with ending_as_on_ctrl_c():
        (suite,) = survey([side], job)
        if suite is None:
            raise InputError(f"Nothing was accepted: {side.account.why_not()}")
        asked = processes or suite.settings.processes
        goal = _TopUp(replace(suite.settings, processes=asked, baselines=str(store.folder)))
        short = {each.id: None for each in choice.outcomes if has.get(each.key, 0) < goal.most_processes}
        yield from (save(outcome) for outcome in choice.outcomes if outcome.id not in short)
        whole = short.keys() - {each.id for each in choice.run.tests if each.paired}
        # A test is run whole, so its other measurements come along. They are not written.
        earlier = {each.key: Series(each.tolerances, each.measurement) for each in run if each.id in whole}
        loop = Loop(goal, side, job, only_progress(progress))
        with device_lock.held(progress), closing(loop.run(list(short), earlier)) as tests:
            for ended in tests:
                topped_up = [outcome for outcome in ended.outcomes if outcome.key in chosen]
                if moved := [each for each in topped_up if not _same_place(each, chosen[each.key])]:
                    yield replace(ended.finished, why=f"{label(moved[0].key)}: {OTHER_PLACE}")
                    continue
                yield from map(save, topped_up) if ended.finished.passed and topped_up else [ended.finished]


def _same_place(outcome: Outcome, other: Outcome) -> bool:
    one, two = outcome.measurement, other.measurement
    return (one.environment, one.machine) == (two.environment, two.machine)


def _names(given: str, test_id: str) -> bool:
    """As on pytest's command line: a folder, a file, a class, or a function with all of its parameters."""
    given = given.removeprefix("./").rstrip("/")
    return test_id == given or test_id.startswith((f"{given}/", f"{given}::", f"{given}["))
