"""The `llmperf` command. A subcommand's module is imported only when it runs, so that `--help` is quick."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from pytest_llmperf.cli import report_arguments, search_arguments
from pytest_llmperf.records.errors import LlmperfError

_PYTEST_ARGUMENTS = "Arguments after -- go to pytest."


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 1 for a regression or a failed test, and with 2 for bad input."""
    words = list(sys.argv[1:] if argv is None else argv)
    split = words.index("--") if "--" in words and words[0] != "compare" else len(words)
    if words and words[0] in search_arguments.COMMANDS:
        try:
            arguments, for_pytest = _parser().parse_known_args(words[:split])
        except SystemExit as error:
            return search_arguments.ABORT if error.code and "--git-step" in words else int(error.code or 0)
    else:
        arguments, for_pytest = _parser().parse_args(words[:split]), []
    arguments.pytest_args = [*for_pytest, *words[split + 1 :]]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        exit_code: int = importlib.import_module(f"{__name__}.{arguments.command}").run(arguments)
        sys.stdout.flush()
    except LlmperfError as error:
        print(f"llmperf: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("llmperf: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # As under `| head`. Python flushes stdout once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return exit_code


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="llmperf", description="Work with the baselines and runs of pytest-llmperf.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.", epilog=epilog)

    compare = command("compare", "judge one file of timings against another, with no model and no GPU")
    compare.add_argument("old", type=Path, metavar="OLD", help="a run file, a baseline file, or timings as JSON Lines")
    compare.add_argument("new", type=Path, metavar="NEW", help="the same, for the run to be judged")
    compare.add_argument("--tolerance", metavar="5%", help="as --llmperf-tolerance (default: what NEW ran with)")
    compare.add_argument("--json", type=Path, metavar="PATH", help="write the verdicts here")

    accept = command("accept", "make the last run the baseline", _PYTEST_ARGUMENTS)
    accept.add_argument("ids", nargs="*", metavar="ID", help="tests or test files (default: all that regressed)")
    accept.add_argument("--reason", required=True, help="why; it is stored in the baseline")
    accept.add_argument("--processes", metavar="N", help="top the run up to so many processes (default: 5)")

    prune = command("prune", "delete this machine's baselines of tests that no longer exist", _PYTEST_ARGUMENTS)
    prune.add_argument("--dry-run", action="store_true", help="only say what would be deleted")

    doctor = command("doctor", "check this machine's fitness for timing, or say whether a model's speed is normal")
    doctor.add_argument("model", nargs="?", metavar="MODEL", help="a hub id, a path or a random: name")
    for name in ("backend", "device", "revision", "file", "tokenizer"):
        doctor.add_argument(f"--{name}", help="as in load()")
    for name, default in (("context", None), ("prompt-tokens", 512), ("new-tokens", 32), ("batch-size", 1)):
        doctor.add_argument(f"--{name}", type=int, default=default, metavar="N", help=f"default: {default or 'auto'}")
    for name, text in (("option", "an option of the engine"), ("generate", "a keyword of its generation")):
        doctor.add_argument(f"--{name}", action="append", default=[], metavar="NAME=VALUE", help=f"{text}; repeatable")
    doctor.add_argument("--before", metavar="CODE", help="Python to run before the model loads, to try out a fix")
    doctor.add_argument("--json", type=Path, metavar="PATH", help="write the model's results here, as a run file")
    search_arguments.declare(command)
    report_arguments.declare(command)
    return parser
