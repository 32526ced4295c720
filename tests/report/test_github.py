from argparse import Namespace

import pytest
from msgspec.structs import replace
from sample_runs import HOSTILE, hostile, of_every_kind, outcome, run

from pytest_llmperf.cli import ab, main
from pytest_llmperf.report import github
from pytest_llmperf.report.explanation import explain
from pytest_llmperf.report.lines import printable
from pytest_llmperf.report.workflow_commands import escape_commands
from pytest_llmperf.runner.comparison import Comparison
from pytest_llmperf.runner.sides import SideLog
from pytest_llmperf.store import run_file
from support.runner_log import commands


@pytest.fixture
def summary(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    return tmp_path / "summary.md"


@pytest.fixture(scope="module")
def slow():
    return outcome(first_us=200_000)


def test_elsewhere_nothing_happens(summary, monkeypatch, capsys, slow):
    monkeypatch.delenv("GITHUB_ACTIONS")
    github.publish([slow])
    assert (capsys.readouterr().out, summary.exists()) == ("", False)


def test_each_verdict_has_its_level(summary, capsys):
    github.publish(of_every_kind().tests)
    levels = {
        (name, properties["title"].partition(":")[0]) for name, properties, _ in commands(capsys.readouterr().out)
    }
    assert levels == {
        ("error", "llmperf regressed"),
        ("error", "llmperf invalid"),
        ("warning", "llmperf new"),
        ("notice", "llmperf improved"),
    }
    assert "4 of 12 measurements regressed" in summary.read_text("utf-8")


@pytest.mark.parametrize("text", HOSTILE)
def test_an_annotation_keeps_text_as_text(summary, capsys, text):
    regressed = hostile(text).tests[0]
    github.publish(
        [regressed], tests={regressed.id: github.PytestResult(summary.parent / "a,b:c%0A.py", 7, failed=True)}
    )
    log = capsys.readouterr().out
    title = printable(f"llmperf regressed: {text} ({text})")
    assert commands(log) == [("error", {"file": "a,b:c%0A.py", "line": "7", "title": title}, explain(regressed))]
    assert len(log.splitlines()) == 1


@pytest.mark.parametrize(
    "text", ["::error::x", "  ::error file=a::x", "a\n\t::add-mask::x", "a\r::debug::", "a ##[error]x"]
)
def test_a_defused_line_is_no_command(text):
    assert commands(text)
    assert not commands(escape_commands(text))


def test_what_the_command_prints_beside_its_verdicts_is_no_command(tmp_path, capsys):
    text = "##[error]x\n::error::y"
    sides = {"old": SideLog({"a": "1"}), "new": SideLog({"a": "1"}, failed={"t": text})}
    ab.show(Comparison(**sides), ("old", "new"), Namespace(json=None, verbose=False), None)
    for name, test_id in (("old", text), ("new", "other")):
        run_file.write(tmp_path / name, run(outcome(test_id)))
    assert main(["compare", str(tmp_path / "old"), str(tmp_path / "new")]) == 1
    assert main(["compare", text, text]) == 2
    printed = "".join(capsys.readouterr())
    assert (printed.count("error::y"), commands(printed)) == (3, [])


def test_an_id_is_not_defused():
    assert escape_commands("  next  pytest a.py::test_b[#1]") == "  next  pytest a.py::test_b[#1]"


def test_a_test_outside_the_workspace_is_given_no_file(summary, capsys, slow):
    github.publish([slow], tests={slow.id: github.PytestResult(summary.parents[1] / "test_app.py", 7, failed=True)})
    assert commands(capsys.readouterr().out)[0][1].keys() == {"title"}


def test_the_limits_hold(summary, capsys, slow):
    summary.write_text("x" * 900_000)
    github.publish([replace(slow, id=f"test_{n}[{'é' * 300}]", notes=("é" * 5000,)) for n in range(200)])
    found = commands(capsys.readouterr().out)
    assert len(found) == 10
    assert found[-1][2] == "191 more are in the job summary."
    assert (len(found[0][1]["title"]), len(found[0][2])) == (255, 4096)
    assert 1_000_000 < summary.stat().st_size <= 2**20
    text = summary.read_text("utf-8")
    assert text.startswith("x" * 900_000 + "\n## ")
    assert "The rest is left out" in text.splitlines()[-1]


def test_a_full_summary_is_left_alone(summary, slow):
    summary.write_text("x" * 2**20)
    github.publish([slow])
    assert summary.stat().st_size == 2**20


def test_a_summary_that_cannot_be_written_is_a_warning(summary, capsys):
    summary.mkdir()
    github.publish([outcome()])
    [(level, _, message)] = commands(capsys.readouterr().out)
    assert level == "warning"
    assert "cannot be written" in message
