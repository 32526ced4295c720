"""What `llmperf ab` and `llmperf bisect` set up alike."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pytest_llmperf.bisect.session import Session
from pytest_llmperf.environments import specs, workspace
from pytest_llmperf.environments.from_specs import SpecBuilder
from pytest_llmperf.environments.indexes import Indexes
from pytest_llmperf.environments.specs import Spec
from pytest_llmperf.machine import device_lock
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.report.progress import Display
from pytest_llmperf.runner.settings import parse_processes, parse_tolerance
from pytest_llmperf.runner.workers import ending_as_on_ctrl_c

_REFUSED = {
    "--llmperf-update": "This command records nothing. Run `pytest --llmperf-update` for that.",
    "--llmperf-in-process": "Each side needs processes of its own. To debug one, run pytest there.",
    "--llmperf-against": "Give the old side with --old or --good.",
    "--llmperf-confirm": "It always runs the old side.",
    "--llmperf-json": "Give --json=PATH.",
}


@contextmanager
def opened(arguments: Namespace, *sides: list[str]) -> Iterator[tuple[Session, list[Spec]]]:
    """Each side is the words of its SPEC."""
    processes = None if arguments.processes is None else parse_processes(arguments.processes)
    tolerance = None if arguments.tolerance is None else parse_tolerance(arguments.tolerance)
    for flag in _REFUSED.keys() & {word.partition("=")[0] for word in arguments.pytest_args}:
        raise InputError(f"`llmperf {arguments.command}` does not take {flag}. {_REFUSED[flag]}")
    if missing := [link for link in arguments.find_links if "://" not in link and not Path(link).exists()]:
        raise InputError(f"--find-links: there is no {missing[0]}. Check the path.")
    if arguments.json and arguments.json.is_dir():
        raise InputError(f"--json: {arguments.json} is a folder. Name a file.")
    indexes = Indexes(find_links=arguments.find_links, no_index=arguments.no_index, offline=arguments.offline)
    parsed = [specs.parse([] if sides == ([specs.BASELINE], []) else words, indexes) for words in sides]
    with ending_as_on_ctrl_c(), Display(sys.stderr) as shown, device_lock.held(shown.tell), workspace.opened() as work:
        session = Session(
            SpecBuilder(work, indexes, shown.tell), arguments.pytest_args, processes, tolerance, shown.tell
        )
        if arguments.command == "bisect" or any(spec.words and not spec.prefix for spec in parsed):
            session.learn_how_to_build()
        yield session, parsed
