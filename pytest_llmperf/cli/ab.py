"""`llmperf ab --old SPEC --new SPEC`."""

from argparse import Namespace
from pathlib import Path

from pytest_llmperf.bisect.ab.alternating import Comparison
from pytest_llmperf.cli import compare, searching
from pytest_llmperf.machine.packages import changes, digest
from pytest_llmperf.report.culprits import moves
from pytest_llmperf.report.explanation import printable


def run(arguments: Namespace) -> int:
    """Exits with 1 for a regression, and for a test that fails on the new side alone."""
    with searching.opened(arguments, arguments.old, arguments.new) as (session, old, new):
        sides = session.sides(old, new)
        comparison = session.compare(*sides, names=("old", "new"))
    comparison.require_both("old", "new")
    exit_code = show(comparison, ("old", "new"), arguments.json)
    return exit_code or int(bool(comparison.new.failed.keys() - comparison.old.failed.keys()))


def show(comparison: Comparison, names: tuple[str, str], json_path: Path | None) -> int:
    old, new = comparison.old, comparison.new
    exit_code = compare.report(comparison.outcomes, {digest(new.packages): new.packages}, json_path)
    for name, tally, other in ((names[0], old, new), (names[1], new, old)):
        for test_id, why in tally.failures(besides=other).items():
            heading = f"{test_id} did not pass on the {name} side:"
            print("\n" + "\n  ".join(map(printable, [heading, *why.splitlines()])))
    # A SPEC that changed nothing must not read as a bump that does no harm.
    if old.samples:
        print("\nPackages that differ:", printable(moves(changes(old.packages, new.packages))) or "none")
    return exit_code
