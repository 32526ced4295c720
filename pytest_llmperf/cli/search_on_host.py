"""`llmperf bisect` on another host. Times of two hosts cannot be pooled, so the agent of one runs the whole search."""

import io
import sys
from argparse import Namespace
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pytest_llmperf.cli import bisect, searching
from pytest_llmperf.environments import checkouts
from pytest_llmperf.machine.text_files import read_text, shown, write_atomically
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.report.progress import Display
from pytest_llmperf.runner.hosts import connecting
from pytest_llmperf.runner.hosts.agent import Agent
from pytest_llmperf.runner.hosts.project import OtherFilesError
from pytest_llmperf.runner.hosts.remote import RemoteHost
from pytest_llmperf.runner.messages import Job
from pytest_llmperf.runner.settings import Hosts, Settings
from pytest_llmperf.runner.workers import ending_as_on_ctrl_c, only_progress
from pytest_llmperf.store import environment_file
from pytest_llmperf.store.baseline_folder import Store

_SIDES = ("good", "bad", "among")
_COPY_AT_EACH_STEP = (
    "--git-step changes no checkout on a host. Copy the project there at each step, with its .git: "
    "git bisect run sh -c 'rsync -a --exclude=.venv ./ HOST:FOLDER/ || exit 128; llmperf bisect --git-step ...'"
)


@dataclass(frozen=True)
class _Request:
    arguments: dict[str, Any]
    host_flags: str
    baselines: dict[str, str] | None
    """By path within their folder, if the search reads any."""
    git_state: list[str | None] | None


@dataclass(frozen=True)
class _Reply:
    exit_code: int
    printed: str
    json: str | None
    baselines: str
    """The folder that they were in."""


def run(command: searching.Command, settings: Settings) -> int:
    arguments, store = command.arguments, Store(Path(settings.baselines))
    suite = searching.look(arguments, collect=True).suite
    tests = suite.tests if suite else ()
    try:
        with (
            ending_as_on_ctrl_c(),
            Display(sys.stderr) as display,
            connecting.connected(settings, Path.cwd(), only_progress(display.tell)) as hosts,
        ):
            machines = {host: host.machine(settings.machine) for host in hosts}
            host = max(hosts, key=lambda host: sum(bool(store.of_test(each, machines[host])) for each in tests))
            display.tell(f"{host.name}: searching there")
            with host.blamed():
                reply = host.call(_search, _request(arguments, settings, host, tests))
    except OtherFilesError as error:
        raise InputError(f"{error.cause} {_COPY_AT_EACH_STEP}") if arguments.git_step else error from None
    print(_as_named_here(reply.printed, arguments, host).replace(reply.baselines, shown(store.folder)), end="")
    if reply.json:
        write_atomically(arguments.json, _as_named_here(reply.json, arguments, host))
    return reply.exit_code


def _request(arguments: Namespace, settings: Settings, host: RemoteHost, tests: Iterable[str]) -> _Request:
    there = vars(arguments) | {side: list(map(host.word_of_spec, getattr(arguments, side))) for side in _SIDES}
    there["pytest_args"] = host.job(Job(tuple(arguments.pytest_args))).args
    there["find_links"] = list(map(host.argument, arguments.find_links))
    store = Store(Path(settings.baselines))
    # git moves the baselines of a checkout with each commit, so they are no reference for its steps.
    is_moved = arguments.git_step and store.folder.resolve().is_relative_to(checkouts.working_tree().root)
    paths = [path for each in tests for path in store.of_test(each)]
    paths += store.folder.glob(f"{environment_file.FOLDER}/*.json")
    is_unread = arguments.good or arguments.among or is_moved
    baselines = None if is_unread else {path.relative_to(store.folder).as_posix(): read_text(path) for path in paths}
    flags = settings.hosts.flags if settings.hosts else ""
    return _Request(there, flags, baselines, _git_state() if arguments.git_step else None)


def _as_named_here(text: str, arguments: Namespace, host: RemoteHost) -> str:
    for word in (word for side in _SIDES for word in getattr(arguments, side) if word.startswith("git:")):
        text = text.replace(host.word_of_spec(word), word)
    return text


def _git_state() -> list[str | None]:
    """All that a step reads from git."""
    head = checkouts.commit_of(checkouts.working_tree(), "HEAD")
    return [head, checkouts.first_marked("good"), checkouts.first_marked("bad")]


def _search(agent: Agent, request: _Request) -> _Reply:
    """Runs in the agent on the other host."""
    if request.git_state and request.git_state != _git_state():
        raise InputError(
            f"The checkout on this host is at another commit, or not in this `git bisect`. {_COPY_AT_EACH_STEP}"
        )
    with TemporaryDirectory(prefix="llmperf-") as folder, redirect_stdout(io.StringIO()) as printed:
        baselines, json = Path(folder, "baselines"), Path(folder, "answer.json")
        for name, text in (request.baselines or {}).items():
            write_atomically(baselines / name, text)
        given: dict[str, object] = {"hosts": Hosts(flags=request.host_flags)}
        given |= {} if request.baselines is None else {"baselines": str(baselines)}
        arguments = Namespace(**request.arguments | {"json": request.arguments["json"] and json})
        exit_code = bisect.search(searching.Command(arguments, searching.look(arguments).suite, agent.tell, given))
        return _Reply(exit_code, printed.getvalue(), read_text(json) if json.exists() else None, str(baselines))
