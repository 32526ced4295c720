"""The summary table in a terminal."""

import pytest
from sample_runs import HOSTILE, hostile, outcome

from pytest_llmperf.report import table
from pytest_llmperf.report.explanation import printable


@pytest.fixture(autouse=True)
def narrow_coloured_terminal(monkeypatch):
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": "dumb"}.items():
        monkeypatch.setenv(name, value)


def test_words_stand_left_and_figures_right():
    rows = [("verdict", "time", "change", "id"), ("new", "1 ms", "", "a"), ("regressed", "100 ms", "+5%", "b")]
    assert table.aligned(rows) == [
        "verdict      time  change  id",
        "new          1 ms          a",
        "regressed  100 ms     +5%  b",
    ]


def test_a_column_may_be_empty():
    assert [line.split() for line in table.aligned([("1 ms", "", "retrieve")], words=0)] == [["1", "ms", "retrieve"]]


def test_a_long_id_is_neither_cut_nor_folded():
    test_id = "test_app.py::test_chat[" + "long words " * 2000 + "]"
    _, short, long = table.lines([outcome("chat"), outcome(test_id)])
    assert short.endswith("  chat")
    assert long.endswith(f"  {test_id}")


@pytest.mark.parametrize("text", [*HOSTILE, "test[bold]x[/bold]", "test[/]", ":smile:"])
def test_text_stays_text(text):
    assert table.lines(hostile(text).tests)[1].endswith(printable(f"  {text} ({text})"))
