"""`llmperf accept [ID...] --reason TEXT`."""

import sys
from argparse import Namespace
from pathlib import Path

from pytest_llmperf.records.errors import InputError
from pytest_llmperf.report import recording
from pytest_llmperf.report.lines import printable
from pytest_llmperf.report.progress import Display
from pytest_llmperf.report.workflow_commands import print_as_text
from pytest_llmperf.runner import acceptance
from pytest_llmperf.runner.messages import Finished
from pytest_llmperf.runner.settings import parse_processes


def run(arguments: Namespace) -> int:
    reason = arguments.reason.strip()
    if not reason.strip("."):
        raise InputError("--reason must say why the change is wanted. The text is stored in the baseline.")
    processes = None if arguments.processes is None else parse_processes(arguments.processes)
    root = acceptance.find_root(Path.cwd())
    choices = acceptance.choose(root, arguments.ids)
    if not choices:
        print("Nothing regressed in the last run. To accept another verdict, give the test's id.")
    failed = recorded = False
    with Display(sys.stderr) as display:
        for choice in choices:
            for result in acceptance.accept(choice, root, reason, processes, arguments.pytest_args, display.tell):
                display.clear()
                if isinstance(result, Finished):
                    failed = True
                    print_as_text(f"{printable(result.id)} was not accepted: it could not be measured again.")
                    print_as_text(result.why or "")
                else:
                    recorded = True
                    print_as_text(recording.describe(*result, verbose=arguments.verbose))
    if recorded:
        print("\nCommit the changes to the baselines.")
    return int(failed)
