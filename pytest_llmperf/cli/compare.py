"""`llmperf compare OLD NEW`."""

from argparse import Namespace
from collections.abc import Iterator

from msgspec.structs import replace

from pytest_llmperf.cli import verdicts
from pytest_llmperf.judge.estimate import FULL_RUN
from pytest_llmperf.judge.outcomes import idle_gates, judge
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import label
from pytest_llmperf.records.metrics import override_tolerances, resolve_tolerances
from pytest_llmperf.records.verdicts import Outcome, Paired
from pytest_llmperf.report.lines import printable
from pytest_llmperf.report.workflow_commands import print_as_text
from pytest_llmperf.runner.settings import Tolerance, parse_tolerance
from pytest_llmperf.store import input_file
from pytest_llmperf.store.pairing import pair_up

_UNPAIRED = "No turn number occurs in both files, so the generations were not compared in pairs."
_FAILING = ("regressed", "stale", "invalid")


def run(arguments: Namespace) -> int:
    """Exits with 1 for a slowdown, and where what the old side has could not be compared."""
    tolerance = None if arguments.tolerance is None else parse_tolerance(arguments.tolerance)
    sides = {arguments.old.resolve(), arguments.new.resolve()}
    if arguments.json and arguments.json.resolve() in sides:
        raise InputError(f"--json would overwrite {arguments.json}, which is being compared. Choose another path.")
    if arguments.json and arguments.json.resolve().parent in sides:
        raise InputError(f"--json would put {arguments.json} among what is being compared. Choose another folder.")
    old, new = input_file.read(arguments.old), input_file.read(arguments.new)
    outcomes = list(_judge_all(old, new, tolerance, against=str(arguments.old)))
    verdicts.report(outcomes, new.environments, arguments)
    judged = {outcome.key for outcome in outcomes} | old.one_off
    if missing := [label(each.key) for each in old.measurements if each.key not in judged]:
        print_as_text(f"\nOnly in {arguments.old}: {printable(', '.join(missing))}")
    in_doubt = [each.measurement for each in outcomes if each.verdict == "inconclusive"]
    if new.takes_a_folder and any(len(each.processes) < FULL_RUN for each in in_doubt):
        print(
            "\nEach file counts as one process. For a narrower confidence interval, give folders of three to five runs."
        )
    if problem := idle_gates(tolerance, outcomes):
        raise InputError(problem)
    has_failed = any(each.verdict in _FAILING or each.reason == "nothing_to_compare" for each in outcomes)
    # A baseline file holds one measurement by its nature, so the others are not missing from it.
    is_unmatched = (missing and not new.is_baseline) or all(each.verdict == "new" for each in outcomes)
    return int(has_failed or bool(is_unmatched))


def _judge_all(
    old: input_file.InputFile, new: input_file.InputFile, tolerance: Tolerance | None, *, against: str
) -> Iterator[Outcome]:
    baselines = {each.key: each for each in old.measurements}
    for measurement in (each for each in new.measurements if each.key not in new.one_off):
        key = measurement.key
        baseline, tolerances = baselines.get(key), new.tolerances.get(key) or resolve_tolerances()
        tolerances = override_tolerances(tolerances, tolerance)
        old_names, new_names = old.process_names.get(key, ()), new.process_names.get(key, ())
        if baseline and (sides := pair_up(baseline, old_names, measurement, new_names)):
            outcome = judge(sides[1], sides[0], tolerances, paired=True)
            # Workers that stood as one are stored apart, so that no process has a turn twice.
            is_joined = len(measurement.processes) > len(baseline.processes)
            stored = replace(measurement, notes=sides[1].notes) if is_joined else sides[1]
            yield replace(outcome, paired=Paired(len(sides[1].processes), against), measurement=stored)
            continue
        if baseline and (old_names or new_names):
            measurement = replace(measurement, notes=(*measurement.notes, _UNPAIRED))
        yield judge(
            measurement,
            baseline,
            tolerances,
            old_packages=old.environments.get(str(baseline.environment)) if baseline else None,
            new_packages=new.environments.get(str(measurement.environment)),
        )
