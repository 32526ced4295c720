"""`llmperf ab --old SPEC --new SPEC`."""

from argparse import Namespace
from contextlib import closing
from pathlib import Path

from pytest_llmperf.bisect.session import Session
from pytest_llmperf.cli import compare, searching
from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.machine.packages import changes, digest
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.report.culprits import moves
from pytest_llmperf.report.explanation import printable
from pytest_llmperf.runner.comparison import Against, Comparison
from pytest_llmperf.runner.confirm import ConfirmedCheck
from pytest_llmperf.runner.sides import Side


def run(arguments: Namespace) -> int:
    """Exits with 1 for a verdict that would fail a check, and where a test could not be compared."""
    with searching.opened(arguments, arguments.old, arguments.new) as (session, (old_spec, new_spec)):
        if not old_spec.words:
            return _against_baselines(session, arguments.json)
        build = session.builder.build
        old, new = Side(build(old_spec, new_spec), old_spec.name), Side(build(new_spec, old_spec))
        comparison = session.compare(old, new)
    comparison.require_both("old", "new")
    show(comparison, ("old", "new"), arguments.json)
    fails = any(map(Against(session.settings, old).fails, comparison.outcomes))
    return int(fails or comparison.is_incomplete)


def _against_baselines(session: Session, json_path: Path | None) -> int:
    new = Side(Environment.current())
    if not (tests := session.tests_of(new)):
        raise InputError(f"Nothing was measured on the new side: {new.account.why_not()}")
    goal = ConfirmedCheck(session.settings, session.progress, asked=True)
    goal.tolerance, session.steps_left = session.tolerance, 1 + session.most_pairs
    with closing(goal.old_sides):
        comparison = session.run(goal, new, tests)
    show(comparison, ("old", "new"), json_path)
    for test_id, why in new.account.failed.items():
        print("\n" + "\n  ".join(map(printable, [f"{test_id} did not pass:", *why.splitlines()])))
    return int(any(map(goal.fails, comparison.outcomes)) or bool(new.account.failed))


def show(comparison: Comparison, names: tuple[str, str], json_path: Path | None) -> None:
    old, new = comparison.old, comparison.new
    compare.report(comparison.outcomes, {digest(new.packages): new.packages}, json_path)
    for name, account, other in ((names[0], old, new), (names[1], new, old)):
        for test_id, why in account.failures(besides=other).items() if old.packages else ():
            heading = f"{test_id} did not pass on the {name} side:"
            print("\n" + "\n  ".join(map(printable, [heading, *why.splitlines()])))
    # A SPEC that changed nothing must not read as a bump that does no harm.
    if old.packages:
        print("\nPackages that differ:", printable(moves(changes(old.packages, new.packages))) or "none")
