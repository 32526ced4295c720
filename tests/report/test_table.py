"""The summary table in a terminal."""

import re

import pytest
from sample_runs import HOSTILE, of_every_kind, on_prompts, outcome, under_load

from pytest_llmperf.report import changes, details, table, wording
from pytest_llmperf.report.lines import printable


@pytest.fixture(autouse=True)
def narrow_coloured_terminal(monkeypatch):
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": "dumb"}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def everything():
    return [*of_every_kind().tests, on_prompts(), under_load(4), under_load(8)]


def test_words_stand_left_and_figures_right():
    rows = [("verdict", "time", "change", "id"), ("new", "1 ms", "", "a"), ("regressed", "100 ms", "+5%", "b")]
    assert table.aligned(rows) == [
        "verdict      time  change  id",
        "new          1 ms          a",
        "regressed  100 ms     +5%  b",
    ]


def lines(outcomes, width):
    return [line for line, _ in table.summary(outcomes, width)]


def test_with_room_each_measurement_has_one_row():
    heading, row = lines([outcome("chat", first_us=184_000)], 120)
    assert re.split("  +", heading) == ["verdict", "first token", "decode", "latency", "peak memory", "measurement"]
    assert re.split("  +", row)[:2] == ["regressed", "184 ms (84% slower)"]


@pytest.mark.parametrize("width", [80, 120])
def test_no_table_wraps_and_no_figure_is_lost(width, everything):
    found = [*lines(everything, width), *details.lines(everything, width, verbose=True)]
    assert [line for line in found if len(line) > width] == []
    words = " ".join(" ".join(found).split())
    cells = [changes.cell(each, name) for each in everything for name in wording.columns(everything)]
    assert [cell for cell in cells if cell not in words] == []


@pytest.mark.parametrize("width", [80, 10**6])
def test_a_long_id_is_neither_cut_nor_folded(width):
    test_id = "test_app.py::test_chat[" + "long words " * 2000 + "]"
    assert any(line.endswith(f"  {test_id}") for line in lines([outcome(test_id)], width))


@pytest.mark.parametrize("width", [80, 1000])
@pytest.mark.parametrize("text", [*HOSTILE, "test[bold]x[/bold]", "test[/]", ":smile:"])
def test_text_stays_text(text, width):
    assert any(line.endswith(printable(f"  {text} ({text})")) for line in lines([outcome(text, text)], width))
