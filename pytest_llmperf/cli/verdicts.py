"""How `compare`, `ab` and a step of `git bisect` give their verdicts."""

import shutil
from argparse import Namespace
from collections.abc import Sequence

from pytest_llmperf.judge.outcomes import with_ratios
from pytest_llmperf.records.measurement import Packages, label
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.report import details, table
from pytest_llmperf.report.explanation import remarks
from pytest_llmperf.report.lines import printable
from pytest_llmperf.report.workflow_commands import print_as_text
from pytest_llmperf.runner.settings import Settings
from pytest_llmperf.store import run_file
from pytest_llmperf.store.run_file import Run


def report(
    outcomes: Sequence[Outcome],
    environments: dict[str, Packages],
    arguments: Namespace,
    settings: Settings | None = None,
) -> None:
    outcomes = with_ratios(outcomes)
    try:
        if arguments.json:
            run_file.write(arguments.json, Run(tuple(outcomes), environments))
    finally:  # Minutes of measuring are not lost to a path that cannot be written.
        _show(outcomes, settings, arguments.verbose)


def _show(outcomes: Sequence[Outcome], settings: Settings | None, verbose: bool) -> None:
    width = shutil.get_terminal_size().columns
    lines = [line for line, _ in table.summary(outcomes, width)] + details.lines(outcomes, width, verbose=verbose)
    for outcome in outcomes:
        if text := remarks(outcome, settings, verbose=verbose):
            lines += ["", printable(label(outcome.key)), text]
    print_as_text("\n".join(lines))
