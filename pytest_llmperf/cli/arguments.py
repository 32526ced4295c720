"""The subcommands of `llmperf`, and their arguments."""

from argparse import ArgumentParser
from pathlib import Path

SEARCH_COMMANDS = ("ab", "bisect")
"""Whatever they do not know goes to pytest."""
ABORT = 128
"""`git bisect run` takes any lower exit code for a verdict on the commit."""
OUTPUTS = {
    "html": "one page with plots, which works offline",
    "markdown": "the verdicts and figures as Markdown",
    "comment": "only what is not green, as Markdown for a pull request; empty if all is green",
    "csv": "a row for each figure of each run",
    "github-action-benchmark": "the JSON that its tool customSmallerIsBetter reads",
    "json": "the shards of one run, merged into one run file",
}

_PYTEST_ARGUMENTS = "Arguments after -- go to pytest."
_SPECS = (
    "A SPEC is a requirement such as transformers==4.52.4, a requirements or lock file, a Python interpreter, git:REF, "
    "or cmd:PREFIX, a command that pytest is run through. Repeat its flag to combine them. "
    "Other arguments go to pytest."
)
_OTHER_TOOLS = (
    "Results are a file from `vllm bench serve`, guidellm, aiperf or llama-bench, or exllamav2's speed log. "
    "A file is one process, and a folder of them is several."
)
_CURRENT = "default: the current environment"


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="llmperf", description="Work with the baselines and runs of pytest-llmperf.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, epilog: str | None = None) -> ArgumentParser:
        return commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.", epilog=epilog)

    init = command("init", "write a first test, the settings and a GitHub workflow; it overwrites nothing")
    init.add_argument("model", nargs="?", metavar="MODEL", help="a hub id, a path or a random: name (default: SmolLM2)")
    init.add_argument("--file", help="as in load()")

    compare = command("compare", "judge one file of timings against another, with no model and no GPU", _OTHER_TOOLS)
    compare.add_argument("old", type=Path, metavar="OLD", help="a run file, a baseline, timings, a curve, or results")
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
    for name in ("backend", "task", "device", "revision", "file", "tokenizer"):
        doctor.add_argument(f"--{name}", help="as in load()")
    for name in ("context", "prompt-tokens", "new-tokens", "batch-size"):
        doctor.add_argument(f"--{name}", type=int, metavar="N", help="as in the marker")
    for name, text in (("option", "an option of the engine"), ("generate", "a keyword of its generation")):
        doctor.add_argument(f"--{name}", action="append", default=[], metavar="NAME=VALUE", help=f"{text}; repeatable")
    doctor.add_argument("--before", metavar="CODE", help="Python to run before the model loads, to try out a fix")
    doctor.add_argument("--json", type=Path, metavar="PATH", help="write the model's results here, as a run file")
    ab = command("ab", "run the tests on two sides in turns, and judge one against the other", _SPECS)
    _side(ab, "--old", "the side to compare with", required=True)
    _side(ab, "--new", f"the side to be judged ({_CURRENT})")
    _shared(ab, "the verdicts", "--llmperf-json")

    bisect = command("bisect", "find the package and the release that made it slow", _SPECS)
    _side(bisect, "--good", "where it was fast (default: the packages stored in the baseline)")
    _side(bisect, "--bad", f"where it is slow ({_CURRENT})")
    _side(bisect, "--among", "one of an ordered list, such as builds of a server; it names the first slow one")
    bisect.add_argument(
        "--git-step", action="store_true", help="for `git bisect run`: exit with 0 if good, 1 if bad, 125 if unknown"
    )
    _shared(bisect, "the culprits")

    report = command("report", "turn runs into a page, Markdown, CSV or JSON", _OTHER_TOOLS)
    report.add_argument(
        "runs", nargs="*", type=Path, metavar="RUN", help="run files or results (default: the last run in .llmperf/)"
    )
    for name, text in OUTPUTS.items():
        report.add_argument(f"--{name}", dest=name, type=Path, metavar="PATH", help=text)
    report.add_argument(
        "--baselines", type=Path, metavar="DIR", help="whose git history gives the trend (default: the run's folder)"
    )
    for each in (compare, accept, ab, bisect):
        each.add_argument("-v", "--verbose", action="store_true", help="show how each verdict was reached")
    return parser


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
