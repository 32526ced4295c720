"""What `llmperf ab` and `llmperf bisect` set up alike."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from pytest_llmperf.bisect.session import Session
from pytest_llmperf.environments import specs, workspace
from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.environments.from_specs import SpecBuilder
from pytest_llmperf.environments.indexes import Indexes
from pytest_llmperf.environments.specs import Spec
from pytest_llmperf.machine import device_lock
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.report.progress import Display
from pytest_llmperf.runner.hosts import flags
from pytest_llmperf.runner.loop import survey
from pytest_llmperf.runner.messages import Job, Suite
from pytest_llmperf.runner.progress import Tell
from pytest_llmperf.runner.settings import Tolerance, parse_processes, parse_tolerance
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.runner.workers import ending_as_on_ctrl_c

_REFUSED = {
    "--llmperf-update": "This command records nothing. Run `pytest --llmperf-update` for that.",
    "--llmperf-changed": "This command measures every selected test. Choose tests by their ids, or with -k.",
    "--llmperf-in-process": "Each side needs processes of its own. To debug one, run pytest there.",
    "--llmperf-against": "Give the old side with --old or --good.",
    "--llmperf-confirm": "This command always runs the old code.",
    "--llmperf-json": "Give --json=PATH.",
}


@dataclass(frozen=True)
class Command:
    arguments: Namespace
    suite: Suite | None
    """What pytest makes of the arguments in the current environment, if it starts there."""
    tell: Tell | None = None
    """In place of the terminal."""
    given: Mapping[str, object] = field(default_factory=dict)
    """Settings that overrule pytest's."""

    @property
    def indexes(self) -> Indexes:
        asked = self.arguments
        return Indexes(find_links=list(asked.find_links), no_index=asked.no_index, offline=asked.offline)


class NoPytestError(InputError):
    """pytest does not start here, so the hosts that it was given are not known."""


def look(arguments: Namespace, *, collect: bool = False) -> Command:
    """Only pytest can tell whether there are hosts, since `addopts` may name them."""
    limits(arguments)
    for flag in _REFUSED.keys() & {word.partition("=")[0] for word in arguments.pytest_args}:
        raise InputError(f"`llmperf {arguments.command}` does not take {flag}. {_REFUSED[flag]}")
    if arguments.json and arguments.json.is_dir():
        raise InputError(f"--json: {arguments.json} is a folder. Name a file.")
    side = Side(Environment.current())
    with ending_as_on_ctrl_c():
        (suite,) = survey([side], Job(tuple(arguments.pytest_args), survey=collect))
    if suite is None and flags.split(flags.with_variable(arguments.pytest_args))[0]:
        raise NoPytestError(
            f"To use other hosts, pytest must also start on this one, but it failed: {side.log.why_not()}"
        )
    return Command(arguments, suite)


def limits(arguments: Namespace) -> tuple[int | None, Tolerance | None]:
    processes = None if arguments.processes is None else parse_processes(arguments.processes)
    return processes, None if arguments.tolerance is None else parse_tolerance(arguments.tolerance)


@contextmanager
def opened(command: Command, *sides: list[str]) -> Iterator[tuple[Session, list[Spec]]]:
    """On this machine, with its locks. Each side is the words of its SPEC."""
    indexes = command.indexes
    if missing := [link for link in indexes.find_links if "://" not in link and not Path(link).exists()]:
        raise InputError(f"--find-links: there is no {missing[0]}. Check the path.")
    parsed = [specs.parse([] if sides == ([specs.BASELINE], []) else words, indexes) for words in sides]
    with ending_as_on_ctrl_c(), Display(sys.stderr) as shown:
        tell = command.tell or shown.tell
        with device_lock.held(tell), workspace.opened() as work:
            arguments, builder = command.arguments, SpecBuilder(work, indexes, tell)
            session = Session(builder, arguments.pytest_args, *limits(arguments), tell, command.given)
            if command.suite:
                session.begin_with(command.suite)
            yield session, parsed
