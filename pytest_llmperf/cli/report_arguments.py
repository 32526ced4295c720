"""The arguments of `llmperf report`."""

from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path

OUTPUTS = {
    "html": "one page with plots, which works offline",
    "markdown": "the verdicts and figures as Markdown",
    "csv": "a row for each figure of each run",
    "github-action-benchmark": "the JSON that its tool customSmallerIsBetter reads",
    "json": "the shards of one run, merged into one run file",
}


def declare(command: Callable[..., ArgumentParser]) -> None:
    report = command("report", "turn runs into a page, Markdown, CSV or JSON")
    report.add_argument("runs", nargs="*", type=Path, metavar="RUN", help="run files (default: the last in .llmperf/)")
    for name, text in OUTPUTS.items():
        report.add_argument(f"--{name}", dest=name, type=Path, metavar="PATH", help=text)
    report.add_argument(
        "--baselines", type=Path, metavar="DIR", help="whose git history gives the trend (default: the run's folder)"
    )
