"""The flags and their ini twins."""

import pytest

ASKING = ("llmperf", "llmperf_update", "llmperf_changed", "llmperf_against")
_SWITCHES = {
    "strict": "Also fail if a baseline, an engine or a GPU is missing, or if nothing was measured",
    "fail_inconclusive": "Fail a test whose result is inconclusive, instead of skipping it",
    "in_process": "Measure in pytest's own process, for debugging. The verdicts are less reliable",
}
_SETTINGS = {
    "baselines": ("DIR", "The folder that holds the baselines (default: baselines, under the rootdir)"),
    "machine": ("NAME", "Store and look up baselines under this name, instead of under the detected hardware"),
    "tolerance": (
        "5%",
        "The slowdown that still passes: one percentage, or one for each metric, as in ttft_s=10%,latency_s=5%",
    ),
    "processes": (
        "N",
        "How many fresh processes record a baseline (default: 5). In a check, the most processes that run the old "
        "code, and likewise the new code",
    ),
    "budget": ("SECONDS", "How long each process may spend on a measurement's trials, beyond the first three trials"),
    "timeout": ("SECONDS", "Fail a trial that takes longer than this. 0 means no limit (default: 600)"),
    "confirm": (
        "auto|never",
        "Whether to confirm a suspected regression by running the baseline's commit and packages too (default: auto)",
    ),
    "build": ("COMMAND", "The command that builds the project's extensions and programs in a checkout of older code"),
    "shard": ("I/N", "Split the tests into N parts and measure only part I, for one job of a CI matrix"),
    "json": ("PATH", "Write the verdicts and the raw times to this JSON file"),
}
_AGAINST = (
    "Compare with older code that runs now, instead of with stored times. Name it by git:REF, a requirement, "
    "a lock file, a Python interpreter, cmd:PREFIX, or the word baseline"
)


def declare(parser: pytest.Parser) -> None:
    group = parser.getgroup("llmperf", "LLM inference speed")
    group.addoption(
        "--llmperf", action="store_true", help="Run the llmperf tests, and fail those that regress from their baselines"
    )
    group.addoption("--llmperf-update", action="store_true", help="Record the baselines that are missing or outdated")
    group.addoption(
        flag("changed"),
        action="store_true",
        help="Like --llmperf, but skip each test whose code, files and packages have not changed",
    )
    group.addoption(
        flag("against"),
        action="append",
        default=[],
        metavar="SPEC",
        help=f"{_AGAINST}. Repeat the flag to combine them",
    )
    parser.addini("llmperf_against", _AGAINST, type="linelist", default=[])
    for name, text in _SWITCHES.items():
        group.addoption(flag(name), action="store_true", help=text)
        parser.addini(f"llmperf_{name}", text, type="bool", default=False)
    for name, (metavar, text) in _SETTINGS.items():
        group.addoption(flag(name), metavar=metavar, help=text.replace("%", "%%"))
        parser.addini(f"llmperf_{name}", text, default=None)


def flag(name: str) -> str:
    return f"--llmperf-{name.replace('_', '-')}"


def asked_for(config: pytest.Config) -> bool:
    return any(map(config.getoption, ASKING))
