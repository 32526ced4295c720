"""The flags and their ini twins."""

import pytest

ASKING = ("llmperf", "llmperf_update", "llmperf_changed", "llmperf_against")
_SWITCHES = {
    "strict": "also fail a missing baseline, engine or GPU, and a run that measured nothing",
    "fail_inconclusive": "fail a result that is too noisy to judge",
    "in_process": "measure in this process, for debugging; verdicts are weaker",
}
_SETTINGS = {
    "baselines": ("DIR", "the folder of baselines (default: baselines, under the rootdir)"),
    "machine": ("NAME", "key baselines by this name and not by the hardware"),
    "tolerance": ("5%", "allowed slowdown of first token and decode, or by metric: ttft_s=10%,latency_s=5%"),
    "processes": ("N", "fresh processes that an update takes (default: 5), and the most for each side of a check"),
    "budget": ("SECONDS", "time for a measurement's trials beyond the first three, in each process"),
    "timeout": ("SECONDS", "the longest that a trial may take; 0 is no limit (default: 600)"),
    "confirm": ("auto|never", "whether doubt is settled by running the baseline's code too (default: auto)"),
    "build": ("COMMAND", "build the project's extensions and programs in place, when its old code is run"),
    "shard": ("I/N", "measure only the I-th of N parts of the suite, for a CI matrix"),
    "json": ("PATH", "write the verdicts and the raw times here"),
}


def declare(parser: pytest.Parser) -> None:
    group = parser.getgroup("llmperf", "LLM inference speed")
    group.addoption("--llmperf", action="store_true", help="measure, check the limits and compare with the baselines")
    group.addoption("--llmperf-update", action="store_true", help="record the baselines that are missing or outdated")
    group.addoption(
        flag("changed"), action="store_true", help="as --llmperf, but skip what no change can have affected"
    )
    against = "judge against this, live: git:REF, a requirement, a lock file, a Python, cmd:PREFIX or baseline"
    group.addoption(flag("against"), action="append", default=[], metavar="SPEC", help=f"{against}; repeatable")
    parser.addini("llmperf_against", against, type="linelist", default=[])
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
