import csv
import io
import json

import pytest
from markdown_it import MarkdownIt
from sample_runs import HOSTILE, hostile, of_every_kind, outcome, run

from pytest_llmperf.records.units import relative
from pytest_llmperf.report import exports, markdown
from pytest_llmperf.report.lines import printable


def parsed(text):
    blocks = MarkdownIt("commonmark").enable("table").parse(text)
    return [token for block in blocks for token in (block, *(block.children or ()))]


def rows(*runs):
    return list(csv.DictReader(io.StringIO(exports.as_csv(runs), newline="")))


@pytest.mark.parametrize("text", HOSTILE)
def test_markdown_keeps_text_as_text(text):
    tokens = parsed(markdown.render(hostile(text).tests, failures={text: text}))
    harmless = parsed(markdown.render(hostile("harmless").tests, failures={"harmless": "harmless"}))
    assert [token.type for token in tokens] == [token.type for token in harmless]
    assert [token.content for token in tokens if token.type == "code_inline"].count(printable(f"{text} ({text})")) == 2


def test_markdown_starts_with_what_regressed():
    lines = markdown.render([outcome("quick"), outcome("slow", first_us=184_000)]).splitlines()
    assert lines[0] == "## 🔴 llmperf: 1 of 2 measurements regressed"
    slow, quick = (line for line in lines if "&nbsp;" in line)
    assert "` slow ` | **184 ms (84% slower)** |" in slow
    assert "*" not in quick


def test_a_broken_limit_is_not_announced_as_a_pass():
    text = markdown.render([outcome()], failures={"test_app.py::test_chat": "too slow"})
    assert text.startswith("## 🔴 llmperf: 1 test failed")


@pytest.mark.parametrize(
    ("metric", "ratio", "words"),
    [
        ("ttft_s", 1.5, "50% slower"),
        ("tokens_per_second", 0.8, "25% faster"),
        ("tokens_per_second", 0.5, "100% faster"),
        ("peak_memory_bytes", 0.25, "75% lower"),
        ("ttft_s", 1.0001, "same"),
    ],
)
def test_a_change_in_words(metric, ratio, words):
    assert relative(ratio, metric) == words


@pytest.mark.parametrize("text", [*HOSTILE, "+1", "-1", "@SUM(A1)", "\t=1"])
def test_csv_keeps_text_as_text(text):
    first = rows(hostile(text))[0]
    assert first["id"] == first["name"] == (f"'{text}" if text.lstrip()[0] in "=+-@" else text)
    assert first["verdict"] == "regressed"


def test_csv_holds_every_figure_of_every_run():
    found = rows(run(outcome(gap_us=15_000), finished="2026-01-01T00:00:00+00:00"), of_every_kind())
    speed = next(row for row in found if row["metric"] == "tokens_per_second")
    assert (speed["finished"][:10], speed["verdict"]) == ("2026-01-01", "improved")
    assert [float(speed[column]) for column in ("value", "baseline", "change", "tolerance")] == pytest.approx(
        [66.7, 50, -0.25, 0.05], rel=0.02
    )
    assert sum(bool(row["depth"]) for row in found) == 768
    assert [row["value"] for row in found if row["metric"] == "stages.retrieve"] == ["0.062"]
    assert [row["reason"] for row in found if row["verdict"] == "invalid"] == ["cache_hit"]


def test_for_the_benchmark_action_smaller_is_always_better():
    entries = json.loads(exports.for_benchmark_action([outcome("chat", gap_us=40_000)]))
    assert [(each["name"], each["value"], each["unit"]) for each in entries] == [
        ("chat: first token", pytest.approx(100, rel=0.02), "ms"),
        ("chat: time per token", pytest.approx(40, rel=0.02), "ms"),
        ("chat: latency", pytest.approx(2000, rel=0.02), "ms"),
        ("chat: peak memory", 2048, "MiB"),
    ]
