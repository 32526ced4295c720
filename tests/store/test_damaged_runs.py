"""Run files that are valid JSON and wrong. Each kind was found by mutating the fields of a real one."""

import json
import operator
from functools import reduce
from pathlib import Path

import pytest

from pytest_llmperf.cli import main
from pytest_llmperf.store import run_file

SAMPLE = Path(__file__).parents[1] / "promises/format-1/run.json"
PLAIN, SWEEP, STAGED = ("tests", 0), ("tests", 1), ("tests", 4)
LAST_RUN = Path(".llmperf/runs/last.json")
REPORT = ["report", "--html=out.html", "--markdown=out.md", "--csv=out.csv", "--github-action-benchmark=out.json"]
COMPARE = ["compare", str(SAMPLE), str(LAST_RUN), "--json=compared.json"]
ACCEPT = ["accept", "--reason=why", "--processes=1"]
GONE = object()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    LAST_RUN.parent.mkdir(parents=True)


def damage(place, value):
    run = json.loads(SAMPLE.read_text())
    parent = reduce(operator.getitem, place[:-1], run)
    if value is GONE:
        del parent[place[-1]]
    else:
        parent[place[-1]] = value
    LAST_RUN.write_text(json.dumps(run, indent=1))


@pytest.mark.parametrize(
    ("place", "value", "words"),
    [
        ((*PLAIN, "metrics", "ttft_s", "value"), -1.0, "Expected `float` >= 0"),
        ((*PLAIN, "metrics", "ttft_s", "value"), 1e308, "far too large at .tests[0].metrics[...].value"),
        ((*PLAIN, "metrics", "ttft_s", "value"), float("nan"), "got text, NaN or"),
        ((*PLAIN, "metrics", "ttft_s", "value"), 10**300, "Expected `float` <= 1e+100"),
        ((*PLAIN, "metrics", "ttft_s", "tolerance"), -2.0, "Expected `float` >= 0"),
        ((*SWEEP, "curve", "cliff", "depth"), 10**400, "<= 10000000 at .tests[1].curve.cliff.depth"),
        ((*PLAIN, "slower_prompts"), {"ttft_s": {"places": [3], "value": 2, "baseline": 1}}, "does not have"),
        ((*SWEEP, "curve", "worse"), [10, 20], "worse where it has no points"),
        ((*SWEEP, "curve", "points", -1, 0), 0, "depths do not rise"),
        ((*STAGED, "measurement", "processes"), GONE, "has figures or a verdict, but no times"),
        ((*STAGED, "measurement", "id"), "another", "holds the measurement of another test"),
        ((*STAGED, "measurement", "machine", "name"), "../elsewhere", "at .tests[4].measurement.machine.name"),
        ((*STAGED, "verdict"), "\udce9", "not valid text"),
        (("baselines",), "a\0b", "at .baselines"),
    ],
    ids=lambda value: "gone" if value is GONE else ascii(value)[:40],
)
def test_what_cannot_be_right_is_refused_by_every_command(capsys, place, value, words):
    damage(place, value)
    for command in (REPORT, COMPARE, ACCEPT):
        assert main(command) == 2
        assert words in capsys.readouterr().err.partition("last.json")[2]
    assert [path.name for path in Path().iterdir()] == [".llmperf"]


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ((*STAGED, "tolerances", "of_a_later_release"), 0.05),
        ((*STAGED, "metrics", "of_a_later_release"), {"value": 1, "baseline": 2, "verdict": "regressed"}),
        ((*STAGED, "ratios", "of_a_later_release"), {"value": 1, "interval": [1, 1]}),
        ((*SWEEP, "tolerances", "tokens_per_second"), GONE),
    ],
)
def test_the_metrics_of_another_release_are_harmless(place, value):
    damage(place, value)
    assert run_file.read(LAST_RUN) == run_file.read(SAMPLE)


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ((*PLAIN, "metrics", "tokens_per_second", "baseline"), 5e-324),
        ((*STAGED, "measurement", "declared", "model"), float("inf")),
    ],
)
def test_an_extreme_number_that_does_no_harm_is_let_through(place, value):
    damage(place, value)
    # The sample holds an invalid measurement.
    assert [main(command) for command in (REPORT, COMPARE, ACCEPT)] == [0, 1, 0]


@pytest.mark.parametrize("place", [("environments",), (*SWEEP, "measurement", "machine")])
def test_a_run_without_what_a_baseline_needs_is_not_accepted(capsys, place):
    damage(place, GONE)
    assert main(ACCEPT) == 2
    assert "lacks its machine or its packages" in capsys.readouterr().err


def test_a_name_too_long_for_the_file_system(capsys):
    damage(("baselines",), "x" * 5000)
    assert (main(REPORT), main(ACCEPT)) == (0, 2)
    assert "File name too long" in capsys.readouterr().err


def test_a_key_that_comes_twice_is_still_placed(capsys):
    LAST_RUN.write_text('{"format": 1,\n"tests": 0,\n"tests": [{}]}')
    assert main(REPORT) == 2
    assert "last.json, line 2: Object missing required field" in capsys.readouterr().err
