"""`llmperf ab --old SPEC --new SPEC`."""

from argparse import Namespace

from msgspec.structs import replace

from pytest_llmperf.bisect.session import Session
from pytest_llmperf.cli import searching, verdicts
from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.machine.packages import changes, digest
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.report.culprits import moves
from pytest_llmperf.report.lines import printable
from pytest_llmperf.report.workflow_commands import print_as_text
from pytest_llmperf.runner.comparison import Comparison
from pytest_llmperf.runner.settings import Settings
from pytest_llmperf.runner.sides import Side


def run(arguments: Namespace) -> int:
    """Exits with 1 for a verdict that would fail a check, and where a test could not be compared."""
    with searching.opened(arguments, arguments.old, arguments.new) as (session, (old_spec, new_spec)):
        if old_spec.words:
            build = session.builder.build
            old, new = Side(build(old_spec, new_spec), old_spec.name), Side(build(new_spec, old_spec))
            comparison = session.compare(old, new)
            comparison.require_both("old", "new")
            has_failed = comparison.fails or comparison.is_incomplete
        else:
            comparison, has_failed = _against_baselines(session)
    settings = replace(session.settings, against=tuple(arguments.old), new_side=tuple(arguments.new))
    show(comparison, ("old", "new"), arguments, settings)
    return int(has_failed)


def _against_baselines(session: Session) -> tuple[Comparison, bool]:
    new = Side(Environment.current())
    if not (tests := session.tests_of(new)):
        raise InputError(f"Nothing was measured on the new side: {new.log.why_not()}")
    comparison = session.run(session.plan(old_code="always"), new, tests)
    return comparison, comparison.fails or bool(new.log.failed)


def show(comparison: Comparison, names: tuple[str, str], arguments: Namespace, settings: Settings) -> None:
    old, new = comparison.old, comparison.new
    # A SPEC that changed nothing must not read as a bump that does no harm.
    if old.packages:
        print_as_text(f"Packages that differ: {printable(moves(changes(old.packages, new.packages))) or 'none'}\n")
    verdicts.report(comparison.outcomes, {digest(new.packages): new.packages}, arguments, settings)
    failures = (old.failures(besides=new), new.failures(besides=old)) if old.packages else ({}, new.failed)
    for name, of_side in zip(names, failures, strict=True):
        for test_id, why in of_side.items():
            heading = f"{test_id} did not pass on the {name} side:"
            print_as_text("\n" + "\n  ".join(map(printable, [heading, *why.splitlines()])))
