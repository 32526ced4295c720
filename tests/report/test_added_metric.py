"""A metric is added by one row, and then shows in the result, the gate and every report."""

import csv
import json
import sys
from xml.etree import ElementTree

import pytest

ROW = """
from pytest_llmperf.records.metrics import METRICS, Metric

METRICS["second_wait_s"] = Metric(title="second wait", unit="seconds", {formula}, floor=1e-3, tolerance=0.05)
"""
FORMULAS = [
    "of_trial=lambda _, trial: trial.waits_us[1] / 1e6",
    "of_processes=lambda processes: min(each.trials[0].waits_us[1] for each in processes) / 1e6",
]
# The third wait shrinks by what the second grows, so that no other metric moves.
TEST = """
    def answer():
        second = float(os.environ["SECOND"])
        for wait in (0.1, second, 0.04 - second, 0.05):
            sleep(wait)
            yield "token"

    def test_chat(llmperf):
        assert llmperf.measure(answer).second_wait_s == pytest.approx(float(os.environ["SECOND"]))
"""
COMMAND = "import sys, conftest; from pytest_llmperf.cli import main; sys.exit(main(sys.argv[1:]))"


@pytest.mark.parametrize("formula", FORMULAS, ids=["of a trial", "of processes"])
def test_one_row_is_enough(project, formula):
    project.pytester.makeconftest(ROW.format(formula=formula))
    project.write(TEST)
    project.update(SECOND=0.01).assert_outcomes(passed=1)
    ((path, baseline),) = project.baselines().items()
    assert baseline["summary"]["second_wait_s"] == 0.01

    checked = project.check("--junitxml=junit.xml", SECOND=0.03)
    checked.assert_outcomes(failed=1)
    (entry,) = project.entries
    assert [name for name, each in entry["metrics"].items() if each["verdict"] == "regressed"] == ["second_wait_s"]
    properties = {each.get("name"): each.get("value") for each in ElementTree.parse("junit.xml").iter("property")}
    assert (properties["llmperf.second_wait_s"], properties["llmperf.second_wait_s.baseline"]) == ("0.03", "0.01")

    def llmperf(*arguments):
        return project.pytester.run(sys.executable, "-c", COMMAND, *arguments)

    compared = llmperf("compare", path, "run.json")
    assert compared.ret == 1
    for output in (checked.stdout, compared.stdout):
        output.fnmatch_lines(["verdict * second wait *", "regressed * 30.0 ms (200% slower) *"])
        output.fnmatch_lines(["regressed: second wait 200% slower (10.0 ms -> 30.0 ms)"])

    formats = ("markdown", "html", "csv", "github-action-benchmark")
    assert llmperf("report", "run.json", *(f"--{name}={name}" for name in formats)).ret == 0
    markdown, page, rows, benchmark = ((project.path / name).read_text("utf-8") for name in formats)
    assert "| Second wait |" in markdown
    assert "**30.0 ms (200% slower)**" in markdown
    assert 'data-title="Second wait">30.0 ms' in page
    assert "Second wait <em>200% slower</em>" in page
    assert {row["metric"]: row["value"] for row in csv.DictReader(rows.splitlines())}["second_wait_s"] == "0.03"
    assert {each["name"]: each["value"] for each in json.loads(benchmark)}["test_app.py::test_chat: second wait"] == 30
