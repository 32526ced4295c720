"""What `llmperf ab` and `llmperf bisect` set up alike."""

import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pytest_llmperf.bisect.ab.alternating import Rules
from pytest_llmperf.bisect.ab.session import Session
from pytest_llmperf.environments import specs, workspace
from pytest_llmperf.environments.indexes import Indexes, redacted
from pytest_llmperf.environments.specs import Spec
from pytest_llmperf.machine.turns import turn
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.report.explanation import printable
from pytest_llmperf.runner.settings import parse_processes, parse_tolerance


@contextmanager
def opened(arguments: Namespace, old: list[str], new: list[str]) -> Iterator[tuple[Session, Spec, Spec]]:
    rules = Rules(
        processes=None if arguments.processes is None else parse_processes(arguments.processes),
        tolerance=None if arguments.tolerance is None else parse_tolerance(arguments.tolerance),
    )
    if missing := [link for link in arguments.find_links if "://" not in link and not Path(link).exists()]:
        raise InputError(f"--find-links: there is no {missing[0]}. Check the path.")
    if arguments.json and arguments.json.is_dir():
        raise InputError(f"--json: {arguments.json} is a folder. Name a file.")
    indexes = Indexes(find_links=arguments.find_links, no_index=arguments.no_index, offline=arguments.offline)
    sides = specs.parse(old, indexes), specs.parse(new, indexes)
    # A job that is cancelled, or loses its terminal, must clean up as after Ctrl-C.
    endings = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
    caught = [each for each in endings if signal.getsignal(each) == signal.SIG_DFL]
    for each in caught:
        signal.signal(each, signal.default_int_handler)
    try:
        with turn(progress), workspace.opened() as folders:
            yield Session(folders, indexes, rules, arguments.pytest_args, progress), *sides
    finally:
        for each in caught:
            signal.signal(each, signal.SIG_DFL)


def progress(text: str) -> None:
    print(f"llmperf: {printable(redacted(text))}", file=sys.stderr, flush=True)
