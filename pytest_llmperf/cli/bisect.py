"""`llmperf bisect`."""

import sys
import traceback
from argparse import Namespace

from msgspec.structs import replace

from pytest_llmperf.bisect import among, git_step, investigation
from pytest_llmperf.cli import ab, searching
from pytest_llmperf.cli.arguments import ABORT
from pytest_llmperf.cli.searching import Command
from pytest_llmperf.machine.text_files import write_atomically
from pytest_llmperf.records.errors import InputError, LlmperfError
from pytest_llmperf.report import culprits, upstream
from pytest_llmperf.report.workflow_commands import print_as_text
from pytest_llmperf.store import documents

_STEP_CODES = {"good": 0, "bad": 1, "cannot tell": 125}
_TO_POST = "A report for the package's maintainers. Check it for anything private before you post it:"


def run(arguments: Namespace) -> int:
    """Exits with 1 only for a slowdown that is confirmed and could not be traced."""
    if arguments.among and (arguments.good or arguments.bad or arguments.git_step or len(arguments.among) < 2):
        raise InputError(
            "Give --among at least twice, with the fast version first. Leave out --good, --bad and --git-step."
        )
    return _step_or_abort(arguments) if arguments.git_step else _here_or_there(arguments)


def _here_or_there(arguments: Namespace) -> int:
    command = searching.look(arguments)
    if command.suite and command.suite.settings.hosts:
        from pytest_llmperf.cli import search_on_host  # It needs execnet, which comes with xdist.

        return search_on_host.run(command, command.suite.settings)
    return search(command)


def search(command: Command) -> int:
    """Runs the search on this machine."""
    arguments = command.arguments
    if arguments.among:
        return _among(command)
    if arguments.git_step:
        return _step(command)
    with searching.opened(command, arguments.good, arguments.bad) as (session, (good, bad)):
        answer = investigation.investigate(session, good, bad)
    # The answer comes last, where it stays on the screen.
    for culprit in answer.culprits:
        print_as_text(f"{_TO_POST}\n\n{upstream.markdown(culprit)}\n")
    print_as_text(culprits.describe(answer))
    if arguments.json:
        write_atomically(arguments.json, documents.render({"culprits": culprits.entries(answer)}))
    return int(bool(answer.suspects) and not answer.culprits)


def _among(command: Command) -> int:
    arguments = command.arguments
    with searching.opened(command, *([word] for word in arguments.among)) as (session, specs):
        found = among.search(session, specs)
    print_as_text(culprits.describe_among(found))
    if arguments.json:
        write_atomically(arguments.json, documents.render({"culprits": culprits.entries_among(found)}))
    return 0


def _step_or_abort(arguments: Namespace) -> int:
    try:
        if arguments.bad:
            raise InputError("--git-step judges the checkout. Leave out --bad.")
        return _here_or_there(arguments)
    except searching.NoPytestError as error:  # This commit may have broken a conftest.py.
        return _tell(git_step.Step("cannot tell", str(error)))
    except LlmperfError as error:
        print_as_text(f"llmperf: {error}", file=sys.stderr)
    except Exception:  # Python would exit with 1, and git would blame the commit for our bug.
        traceback.print_exc()
    return ABORT


def _step(command: Command) -> int:
    arguments = command.arguments
    with searching.opened(command, arguments.good, []) as (session, (good, _)):
        step = git_step.judge_checkout(session, good)
    if step.comparison and step.comparison.outcomes:
        settings = replace(session.settings, against=tuple(arguments.good))
        ab.show(step.comparison, ("good", "checked-out"), arguments, settings)
    return _tell(step)


def _tell(step: git_step.Step) -> int:
    print_as_text(f"\nThis commit: {step.verdict}" + (f" ({step.why})" if step.why else ""))
    return _STEP_CODES[step.verdict]
