"""The arguments of `llmperf ab` and `llmperf bisect`."""

from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path

COMMANDS = ("ab", "bisect")
"""Whatever they do not know goes to pytest."""
ABORT = 128
"""`git bisect run` takes any lower exit code for a verdict on the commit."""

_EPILOG = (
    "A SPEC is a requirement such as transformers==4.52.4, a requirements or lock file, a Python interpreter, git:REF, "
    "or cmd:PREFIX, a command that pytest is run through. Repeat its flag to combine them. "
    "Other arguments go to pytest."
)
_CURRENT = "default: the current environment"


def declare(command: Callable[..., ArgumentParser]) -> None:
    ab = command("ab", "run the tests on two sides in turns, and judge one against the other", _EPILOG)
    _side(ab, "--old", "the side to compare with", required=True)
    _side(ab, "--new", f"the side to be judged ({_CURRENT})")
    _shared(ab, "the verdicts", "--llmperf-json")

    bisect = command("bisect", "find the package and the release that made it slow", _EPILOG)
    _side(bisect, "--good", "where it was fast (default: the packages stored in the baseline)")
    _side(bisect, "--bad", f"where it is slow ({_CURRENT})")
    bisect.add_argument(
        "--git-step", action="store_true", help="for `git bisect run`: exit with 0 if good, 1 if bad, 125 if unknown"
    )
    _shared(bisect, "the culprits")


def _side(parser: ArgumentParser, flag: str, text: str, *, required: bool = False) -> None:
    parser.add_argument(flag, action="append", default=[], required=required, metavar="SPEC", help=text)


def _shared(parser: ArgumentParser, written: str, *other_names: str) -> None:
    parser.allow_abbrev = False  # Else pytest's --no-header or --new-first could be taken for one of ours.
    parser.add_argument("--tolerance", metavar="5%", help="as --llmperf-tolerance")
    parser.add_argument("--processes", metavar="N", help="the most that each side of a comparison takes (default: 8)")
    parser.add_argument("--find-links", action="append", default=[], metavar="DIR", help="more wheels; repeatable")
    parser.add_argument("--no-index", action="store_true", help="ask no package index")
    parser.add_argument("--offline", action="store_true", help="use only local wheels and uv's cache")
    parser.add_argument("--json", *other_names, type=Path, metavar="PATH", help=f"write {written} here")
