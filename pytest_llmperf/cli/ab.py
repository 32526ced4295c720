"""`llmperf ab --old SPEC --new SPEC`."""

import sys
from argparse import Namespace
from pathlib import Path

from msgspec.structs import replace

from pytest_llmperf.bisect.session import Session
from pytest_llmperf.cli import searching, verdicts
from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.environments.specs import BASELINE, Spec
from pytest_llmperf.machine.packages import changes, digest
from pytest_llmperf.report.culprits import moves
from pytest_llmperf.report.lines import printable
from pytest_llmperf.report.progress import Display
from pytest_llmperf.report.workflow_commands import print_as_text
from pytest_llmperf.runner.baselines import Baselines
from pytest_llmperf.runner.comparison import Comparison, comparable_tests
from pytest_llmperf.runner.loop import Loop
from pytest_llmperf.runner.messages import Job
from pytest_llmperf.runner.plan import Plan
from pytest_llmperf.runner.settings import Settings
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.runner.workers import ending_as_on_ctrl_c, only_progress


def run(arguments: Namespace) -> int:
    """Exits with 1 for a verdict that would fail a check, and where a test could not be compared."""
    command, is_named = searching.look(arguments), (arguments.old, arguments.new) != ([BASELINE], [])
    sides = {"against": tuple(arguments.old), "new_side": tuple(arguments.new)}
    if command.suite and command.suite.settings.hosts:
        settings = command.suite.settings
        comparison = _on_hosts(command, replace(settings, **sides), is_named)
    else:
        with searching.opened(command, arguments.old, arguments.new) as (session, specs):
            comparison = _here(session, *specs)
            settings = session.settings
    show(comparison, ("old", "new"), arguments, replace(settings, **sides))
    return int(comparison.fails or (comparison.is_incomplete if is_named else bool(comparison.new.failed)))


def _here(session: Session, old: Spec, new: Spec) -> Comparison:
    if old.words:
        build = session.builder.build
        comparison = session.compare(Side(build(old, new), old.name), Side(build(new, old)))
        comparison.require_both("old", "new")
        return comparison
    side = Side(Environment.current())
    tests = comparable_tests(side, session.survey(side)[0])
    return session.run(session.plan(old_code="always"), side, tests)


def _on_hosts(command: searching.Command, settings: Settings, is_named: bool) -> Comparison:
    from pytest_llmperf.runner.hosts import connecting, two_sides  # They need execnet, which comes with xdist.

    processes, tolerance = searching.limits(command.arguments)
    settings = replace(settings, processes=processes or settings.processes)
    plan = Plan(settings, tolerance=tolerance, old_code="never" if is_named else "always")
    job = Job(tuple(command.arguments.pytest_args), check_limits=False)
    with ending_as_on_ctrl_c(), Display(sys.stderr) as display:
        loop = Loop(plan, Baselines(settings), Side(Environment.current()), job, only_progress(display.tell))
        with connecting.connected(settings, Path.cwd(), loop.say) as hosts:
            comparison = two_sides.compare(loop, hosts, command.indexes)
    if is_named:
        comparison.require_both("old", "new")
    return comparison


def show(comparison: Comparison, names: tuple[str, str], arguments: Namespace, settings: Settings) -> None:
    old, new = comparison.old, comparison.new
    # A SPEC that changed nothing must not read as a bump that does no harm.
    if old.packages:
        print_as_text(f"Packages that differ: {printable(moves(changes(old.packages, new.packages))) or 'none'}\n")
    verdicts.report(
        comparison.outcomes, {digest(new.packages): new.packages, **comparison.other_packages}, arguments, settings
    )
    failures = (old.failures(besides=new), new.failures(besides=old)) if old.packages else ({}, new.failed)
    for name, of_side in zip(names, failures, strict=True):
        for test_id, why in of_side.items():
            heading = f"{test_id} did not pass on the {name} side:"
            print_as_text("\n" + "\n  ".join(map(printable, [heading, *why.splitlines()])))
