"""The subcommands of `llmperf`, and their arguments."""

from argparse import ArgumentParser
from pathlib import Path

SEARCH_COMMANDS = ("ab", "bisect")
"""These pass the arguments that they do not know on to pytest."""
ABORT = 128
"""`git bisect run` takes any lower exit code for a verdict on the commit."""
OUTPUTS = {
    "html": "write one HTML page with plots, which works offline",
    "markdown": "write the verdicts and figures as Markdown",
    "comment": "write a pull request comment on the tests that did not pass; it is empty if all passed",
    "csv": "write a CSV file with a row for each metric of each run",
    "github-action-benchmark": "write JSON for github-action-benchmark's tool customSmallerIsBetter",
    "json": "merge the shards of one run into one run file",
}

_PYTEST_ARGUMENTS = "Arguments after -- go to pytest."
_SPECS = (
    "A SPEC is a requirement such as transformers==4.52.4, a requirements or lock file, a Python interpreter, git:REF, "
    "or cmd:PREFIX, a command that pytest is run through. Repeat a flag to combine several. "
    "Other arguments go to pytest."
)
_OTHER_TOOLS = (
    "A run file is what --llmperf-json writes. This command also reads the results of `vllm bench serve`, guidellm, "
    "aiperf and llama-bench, and exllamav2's speed log. Each such file counts as one process, so give a folder of "
    "them for a narrower confidence interval."
)
_CURRENT = "default: the current environment"
_MODEL = "a Hugging Face id, a path, or a model with random weights such as random:llama-tiny"
_TOLERANCE = "the slowdown that still passes: one percentage, or one for each metric"
_LOADING = {
    "backend": "the engine that loads the model, such as transformers or llama-cpp (default: detected)",
    "task": "generate, embed, rerank or transcribe (default: detected)",
    "device": "where the model runs, such as cpu or cuda (default: the GPU if there is one)",
    "revision": "the branch, tag or commit of a model on Hugging Face",
    "file": "the GGUF file to load, if the model has several",
    "tokenizer": "the id or path of a tokenizer to use instead of the model's own",
}
_SIZES = {
    "context": "the size of the context window, in tokens",
    "prompt-tokens": "the length of the prompt, in tokens",
    "new-tokens": "how many tokens to generate",
    "batch-size": "how many sequences to run at once",
}


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="llmperf", description="Work with the baselines and runs of pytest-llmperf.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, epilog: str | None = None) -> ArgumentParser:
        return commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.", epilog=epilog)

    init = command("init", "write a first test, the settings and a GitHub workflow, without overwriting any file")
    init.add_argument("model", nargs="?", metavar="MODEL", help=f"{_MODEL} (default: SmolLM2)")
    init.add_argument("--file", help=_LOADING["file"])

    compare = command(
        "compare", "check one file of timings for a regression from another, without running a model", _OTHER_TOOLS
    )
    compare.add_argument(
        "old",
        type=Path,
        metavar="OLD",
        help="a run file, a baseline, a CSV or JSON Lines file of timings, or another tool's results",
    )
    compare.add_argument("new", type=Path, metavar="NEW", help="the timings to check, in any of the same formats")
    compare.add_argument("--tolerance", metavar="5%", help=f"{_TOLERANCE} (default: as stored in NEW)")
    compare.add_argument("--json", type=Path, metavar="PATH", help="write the verdicts to this JSON file")

    accept = command("accept", "keep a change that you meant, by making the last run the baseline", _PYTEST_ARGUMENTS)
    accept.add_argument("ids", nargs="*", metavar="ID", help="tests or test files (default: all that regressed)")
    accept.add_argument("--reason", required=True, help="why the change is wanted; this text is stored in the baseline")
    accept.add_argument(
        "--processes", metavar="N", help="measure again until the baseline has N processes (default: 5)"
    )

    prune = command("prune", "delete this machine's baselines of tests that no longer exist", _PYTEST_ARGUMENTS)
    prune.add_argument("--dry-run", action="store_true", help="only say what would be deleted")

    doctor = command(
        "doctor", "check whether this machine is quiet enough for timing, or whether a model's speed is normal"
    )
    doctor.add_argument("model", nargs="?", metavar="MODEL", help=_MODEL)
    for name, text in _LOADING.items():
        doctor.add_argument(f"--{name}", help=text)
    for name, text in _SIZES.items():
        doctor.add_argument(f"--{name}", type=int, metavar="N", help=text)
    for name, text in (("option", "an option for loading the model"), ("generate", "an option for generating")):
        doctor.add_argument(f"--{name}", action="append", default=[], metavar="NAME=VALUE", help=f"{text}; repeatable")
    doctor.add_argument("--before", metavar="CODE", help="Python to run before the model loads, to try out a fix")
    doctor.add_argument("--json", type=Path, metavar="PATH", help="write the model's results to this JSON file")
    ab = command(
        "ab", "compare two versions of the code or its packages, by running the tests on both in turns", _SPECS
    )
    _side(ab, "--old", "the version to compare with", required=True)
    _side(ab, "--new", f"the version to check for a regression ({_CURRENT})")
    _shared(ab, "the verdicts", "--llmperf-json")

    bisect = command("bisect", "find the package and the release that caused a regression", _SPECS)
    _side(bisect, "--good", "a version without the regression (default: the packages stored in the baseline)")
    _side(bisect, "--bad", f"a version with the regression ({_CURRENT})")
    _side(
        bisect,
        "--among",
        "search a list instead, such as the builds of a server; repeat the flag for each, oldest first",
    )
    bisect.add_argument(
        "--git-step",
        action="store_true",
        help="check one commit for `git bisect run`: exit with 0 if it is good, 1 if bad, and 125 if unknown",
    )
    _shared(bisect, "the guilty releases")

    report = command("report", "turn runs into an HTML page, Markdown, CSV or JSON", _OTHER_TOOLS)
    report.add_argument(
        "runs",
        nargs="*",
        type=Path,
        metavar="RUN",
        help="run files or another tool's results (default: the last run in .llmperf/)",
    )
    for name, text in OUTPUTS.items():
        report.add_argument(f"--{name}", dest=name, type=Path, metavar="PATH", help=text)
    report.add_argument(
        "--baselines",
        type=Path,
        metavar="DIR",
        help="the folder of baselines whose git history is plotted (default: the folder that the run used)",
    )
    for each in (compare, accept, ab, bisect):
        each.add_argument("-v", "--verbose", action="store_true", help="show how each verdict was reached")
    return parser


def _side(parser: ArgumentParser, flag: str, text: str, *, required: bool = False) -> None:
    parser.add_argument(flag, action="append", default=[], required=required, metavar="SPEC", help=text)


def _shared(parser: ArgumentParser, written: str, *other_names: str) -> None:
    parser.allow_abbrev = False  # Else pytest's --no-header or --new-first could be taken for one of ours.
    parser.add_argument("--tolerance", metavar="5%", help=_TOLERANCE)
    parser.add_argument(
        "--processes",
        metavar="N",
        help="the most processes for each version in a comparison (default: 8, or 10 with eight or more cores)",
    )
    parser.add_argument(
        "--find-links",
        action="append",
        default=[],
        metavar="DIR",
        help="also look for wheels in this folder; repeatable",
    )
    parser.add_argument("--no-index", action="store_true", help="do not use a package index")
    parser.add_argument("--offline", action="store_true", help="use only local wheels and uv's cache")
    parser.add_argument("--json", *other_names, type=Path, metavar="PATH", help=f"write {written} to this JSON file")
