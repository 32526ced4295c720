"""`llmperf accept`: choosing measurements from the last runs, and adding the workers that a baseline needs."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.judge.decide import Table
from pytest_llmperf.judge.outcomes import judge
from pytest_llmperf.machine import device_lock, source
from pytest_llmperf.machine.packages import digest
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Key, Measurement, label
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.units import some
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner import policies
from pytest_llmperf.runner.attempt import TestEnded
from pytest_llmperf.runner.baselines import Baselines
from pytest_llmperf.runner.case import OTHER_PLACE
from pytest_llmperf.runner.loop import Loop, survey
from pytest_llmperf.runner.messages import Finished, Job, Notice
from pytest_llmperf.runner.plan import Plan
from pytest_llmperf.runner.progress import Tell
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.runner.workers import ending_as_on_ctrl_c, only_progress
from pytest_llmperf.store import last_runs
from pytest_llmperf.store.baseline_file import Baseline
from pytest_llmperf.store.baseline_folder import Store
from pytest_llmperf.store.last_runs import LastRuns
from pytest_llmperf.store.run_file import Run

if TYPE_CHECKING:
    from pytest_llmperf.runner.hosts.remote import RemoteHost

_NO_HOSTS = (
    "That run was measured on other hosts, so this machine cannot add to it. "
    'Name them as you did for pytest: llmperf accept --reason "..." -- --tx SPEC'
)


@dataclass(frozen=True)
class Choice:
    """The outcomes to accept from one run."""

    run: Run
    outcomes: list[Outcome]


def find_root(start: Path) -> Path:
    for folder in (start, *start.parents):
        if (folder / last_runs.FOLDER).is_dir():
            return folder
    raise InputError(f"There is no run to accept: no {last_runs.FOLDER}/ here or above. Run `pytest --llmperf` first.")


def choose(root: Path, ids: Sequence[str]) -> list[Choice]:
    """With no ids, what regressed in the last run. Else each measurement comes from the last run that took it."""
    runs, latest = [], dict[Key, tuple[int, Outcome]]()
    for place, run in enumerate(LastRuns(root)):
        if not ids:
            return [Choice(run, regressed)] if (regressed := [o for o in run.tests if o.verdict == "regressed"]) else []
        runs.append(run)
        # A test that ran again may have stopped taking a measurement.
        newer = {test_id for test_id, _ in latest}
        latest |= {
            each.key: (place, each) for each in run.tests if each.id not in newer and each.verdict != "unaffected"
        }
    chosen = {each.key: (place, each) for given in ids or [""] for place, each in _meant(given, latest.values())}
    for _, each in chosen.values():
        if each.verdict == "invalid":
            raise InputError(f"{label(each.key)} is invalid, so it cannot be a baseline. {each.message}")
    by_run = ([each for its_place, each in chosen.values() if its_place == place] for place in range(len(runs)))
    return [Choice(run, outcomes) for run, outcomes in zip(runs, by_run, strict=True) if outcomes]


def _meant(given: str, latest: Iterable[tuple[int, Outcome]]) -> list[tuple[int, Outcome]]:
    """The outcomes that `given` names. Tests that passed keep their baselines, unless all that it names passed."""
    named = [(place, each) for place, each in latest if _names(given, each.id)]
    if not named:
        raise InputError(f"No recent run measured {given or 'anything'}. Run `pytest --llmperf` first.")
    open_tests = {each.id for _, each in named if each.verdict != "pass"}
    return [(place, each) for place, each in named if each.id in open_tests] or named


def accept(
    choice: Choice,
    root: Path,
    reason: str,
    processes: int | None,
    pytest_args: Sequence[str],
    progress: Tell,
) -> Iterator[tuple[Outcome, Path] | Finished]:
    """Yields each outcome with the file that was written, or its test's end if that could not run again."""
    store, side = Store(root / (choice.run.baselines or "baselines")), Side(Environment.current())
    # Taking turns cools a worker's caches, so times from pairs cannot be a baseline.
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
            raise InputError(f"Nothing was accepted: {side.log.why_not()}")
        asked = processes or suite.settings.processes
        plan = Plan(replace(suite.settings, processes=asked, baselines=str(store.folder)), records=True)
        _, most = policies.crew_size(plan, 0, in_turns=False)
        short = {each.id: None for each in choice.outcomes if has.get(each.key, 0) < most}
        whole = short.keys() - {each.id for each in choice.run.tests if each.paired}
        # A test is run whole, so its other measurements come along. They are not written.
        earlier = {each.key: Table(each.tolerances, each.measurement) for each in run if each.id in whole}
        loop = Loop(plan, Baselines(plan.settings), side, job, only_progress(progress), earlier=earlier)
        wanted = {each.id: each.measurement for each in choice.outcomes if each.id in short}
        if wanted and choice.run.on_hosts and not plan.settings.hosts:
            raise InputError(_NO_HOSTS)
        yield from (save(outcome) for outcome in choice.outcomes if outcome.id not in short)
        with closing((_on_hosts if wanted and plan.settings.hosts else _here)(loop, wanted)) as tests:
            for ended in tests:
                topped_up = [outcome for outcome in ended.outcomes if outcome.key in chosen]
                changes = (_change(chosen[each.key], each, each.key in earlier) for each in topped_up)
                if change := next(filter(None, changes), None):
                    yield replace(ended.finished, why=change)
                    continue
                yield from map(save, topped_up) if ended.finished.passed and topped_up else [ended.finished]


def _here(loop: Loop, wanted: Mapping[str, Measurement]) -> Generator[TestEnded]:
    with device_lock.held(lambda text: loop.say(Notice(text))):
        yield from loop.run(list(wanted))


def _on_hosts(loop: Loop, wanted: Mapping[str, Measurement]) -> Generator[TestEnded]:
    """Each test goes to hosts with the hardware that measured it, and if possible with the same packages."""
    from pytest_llmperf.runner.hosts import connecting, dealing  # They need execnet, which comes with xdist.

    with connecting.connected(loop.plan.settings, Path.cwd(), loop.say) as hosts:
        packages = {host: digest(host.packages()) for host in hosts}
        shares: dict[tuple[RemoteHost, ...], list[str]] = {}
        for test_id, then in wanted.items():
            alike = tuple(host for host in hosts if host.machine(loop.plan.settings.machine) == then.machine)
            if not alike:
                machine = then.machine and (then.machine.gpu or then.machine.cpu)
                raise InputError(
                    f"{test_id} was not accepted: no host has the hardware that measured it ({machine}). "
                    "Give the --tx of that run, or -n 0 if it was measured here."
                )
            same = tuple(host for host in alike if packages[host] == then.environment)
            shares.setdefault(same or alike, []).append(test_id)
        for fitting, tests in shares.items():
            yield from dealing.Dealer(loop, {host: hosts[host] for host in fitting}, [tests]).run()


def _change(chosen: Outcome, topped_up: Outcome, is_pooled: bool) -> str | None:
    """Why the added workers did not measure what the user accepted, if they did not."""
    then, now, name = chosen.measurement, topped_up.measurement, label(chosen.key)
    if (then.environment, then.machine) != (now.environment, now.machine):
        return f"{name}: {OTHER_PLACE}"
    if then.source and now.source and (files := source.changes(then.source, now.source, now.id)):
        return f"{name}: {some(files)} changed since that run. Run `pytest --llmperf` again."
    added = replace(now, processes=now.processes[len(then.processes) :] if is_pooled else now.processes)
    timings = {each: share for each, share in chosen.tolerances.items() if METRICS[each].takes_bare_tolerance}
    if is_pooled and added.processes and judge(added, then, timings).verdict in ("regressed", "improved"):
        return f"{name}: the test no longer takes the time that it took in that run. Run `pytest --llmperf` again."
    return None


def _names(given: str, test_id: str) -> bool:
    """As on pytest's command line: a folder, a file, a class, or a function with all of its parameters."""
    given = given.removeprefix("./").rstrip("/")
    return test_id == given or test_id.startswith((f"{given}/", f"{given}::", f"{given}["))
