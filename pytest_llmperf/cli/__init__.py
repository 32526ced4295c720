"""The `llmperf` command. A subcommand's module is imported only when it runs, so that `--help` is quick."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

from pytest_llmperf.cli.arguments import ABORT, SEARCH_COMMANDS, make_parser
from pytest_llmperf.records.errors import LlmperfError
from pytest_llmperf.report.workflow_commands import print_as_text


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 1 for a regression or a failed test, and with 2 for bad input."""
    words = list(sys.argv[1:] if argv is None else argv)
    split = words.index("--") if "--" in words and words[0] != "compare" else len(words)
    if words and words[0] in SEARCH_COMMANDS:
        try:
            arguments, for_pytest = make_parser().parse_known_args(words[:split])
        except SystemExit as error:
            return ABORT if error.code and "--git-step" in words else int(error.code or 0)
    else:
        arguments, for_pytest = make_parser().parse_args(words[:split]), []
    arguments.pytest_args = [*for_pytest, *words[split + 1 :]]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        exit_code: int = importlib.import_module(f"{__name__}.{arguments.command}").run(arguments)
        sys.stdout.flush()
    except LlmperfError as error:
        print_as_text(f"llmperf: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("llmperf: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # As under `| head`. Python flushes stdout once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return exit_code
