"""The page's flame graph, and a history by commit."""

import csv
from pathlib import Path

import pytest
from msgspec.structs import replace
from sample_runs import HOSTILE, outcome, paired, run

from pytest_llmperf.cli import main
from pytest_llmperf.records.measurement import Source
from pytest_llmperf.records.work import Work
from pytest_llmperf.report.page import flames, trend
from pytest_llmperf.store import run_file

OLD = ((0, "app.answer", 10, 1), (1, "app.fast", 30, 1), (1, "app.search", 20, 1))
NEW = ((0, "app.answer", 10, 1), (1, "app.search", 20, 1), (2, "app.rerank", 140, 1))


def with_stacks(old, new):
    slower = outcome(first_us=200_000)
    counted = replace(slower.measurement, work=Work(stacks=new))
    return replace(slower, measurement=counted, reference=replace(slower.reference, stacks=old))


def at(commit, day, **timings):
    judged = paired(**timings)
    measurement = replace(judged.measurement, source=Source(files={}, commit=commit * 40))
    return run(replace(judged, measurement=measurement), finished=f"2026-03-0{day}T09:30:00+00:00")


def test_the_flame_graph_shows_what_came_and_what_went_within_its_caller():
    (flame,) = flames.of(with_stacks(OLD, NEW))
    assert "prefill" in flame.title
    assert [(box.name, box.depth, box.left, box.width, box.kind, round(box.heat)) for box in flame.boxes] == [
        ("app.answer", 0, 0, 100, "better", 0),
        ("app.fast", 1, 0, 15, "better", 21),
        ("app.search", 1, 15, 80, "better", 0),
        ("app.rerank", 2, 15, 70, "worse", 100),
    ]


@pytest.mark.parametrize("sides", [((), NEW), (OLD, ())])
def test_there_is_no_flame_graph_of_one_side(sides):
    assert not list(flames.of(with_stacks(*sides)))


def test_a_functions_name_stays_text_and_the_page_has_no_script(tmp_path):
    run_file.write(tmp_path / "run.json", run(with_stacks(OLD, ((0, f'">{HOSTILE[0]}', 99, 1),))))
    assert main(["report", f"{tmp_path}/run.json", f"--html={tmp_path}/page.html"]) == 0
    page = (tmp_path / "page.html").read_text("utf-8")
    assert 'class="flame"' in page
    assert "<script" not in page


def test_a_history_is_by_commit_and_plots_the_judged_change():
    runs = [at("a", 1, first_us=100_000), at("b", 2, first_us=150_000)]
    ((history,),) = trend.of_all(runs, None).values()
    first_token = history.plots[0]
    assert [name for _, name in first_token.x_ticks] == ["aaaaaaaa", "bbbbbbbb"]
    assert "% worse" in first_token.title
    assert [dot.kind for dot in first_token.dots] == ["pass", "regressed"]


def test_the_line_of_a_history_leaves_out_what_could_not_be_judged():
    runs = [at(commit, day, first_us=100_000) for day, commit in enumerate("abc", 1)]
    (second,) = runs[1].tests
    noisy = {"ttft_s": replace(second.metrics["ttft_s"], verdict="inconclusive", change=0.3)}
    runs[1] = replace(runs[1], tests=(replace(second, metrics=noisy),))
    ((history,),) = trend.of_all(runs, None).values()
    assert [dot.kind for dot in history.plots[0].dots] == ["pass", "inconclusive", "pass"]
    assert len(history.plots[0].lines[-1][1].split()) == 2


def test_the_csv_names_each_commit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = {"a": at("a", 1, first_us=100_000), "b": at("b", 2, first_us=150_000)}
    for name, each in runs.items():
        run_file.write(Path(f"{name}.json"), each)
    assert main(["report", "a.json", "b.json", "--csv=out.csv"]) == 0
    rows = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    changes = {row["commit"]: float(row["change"]) for row in rows if row["metric"] == "ttft_s"}
    assert changes == {name * 40: each.tests[0].metrics["ttft_s"].change for name, each in runs.items()}
