"""`llmperf accept [ID...] --reason TEXT`."""

from argparse import Namespace
from pathlib import Path

from pytest_llmperf.records.errors import InputError
from pytest_llmperf.report import recording
from pytest_llmperf.report.explanation import printable
from pytest_llmperf.runner import acceptance
from pytest_llmperf.runner.messages import Finished
from pytest_llmperf.runner.settings import parse_processes


def run(arguments: Namespace) -> int:
    reason = arguments.reason.strip()
    if not reason.strip("."):
        raise InputError("--reason must say why the new speed is right. It is stored for the next reader.")
    processes = None if arguments.processes is None else parse_processes(arguments.processes)
    root = acceptance.find_root(Path.cwd())
    choices = acceptance.choose(root, arguments.ids)
    if not choices:
        print("Nothing regressed in the last run. To accept another verdict, give the test's id.")
    failed = False
    for choice in choices:
        for result in acceptance.accept(choice, root, reason, processes, arguments.pytest_args, _progress):
            if isinstance(result, Finished):
                failed = True
                print(f"{printable(result.id)} was not accepted: it could not be measured again.\n{result.why or ''}")
            else:
                print(recording.describe(*result))
    return int(failed)


def _progress(text: str) -> None:
    print(f"llmperf: {printable(text)}", flush=True)
