"""`llmperf compare` on timings that took turns."""

import json
import random

import pytest

from pytest_llmperf.cli import main
from pytest_llmperf.store import run_file


def lines(cost=1.0, processes="abc", turns=range(6)):
    """The host's speed differs widely from process to process and from turn to turn."""
    return [
        {"test": "chat", "process": process, "turn": turn, "token_times_s": [0.1 * host, (0.1 + 0.02 * cost) * host]}
        for process in processes
        for turn in turns
        for host in [random.Random(f"{process}{turn}").uniform(1, 2) * (1 + ord(process) % 3)]
    ]


@pytest.fixture
def compare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(old, new):
        for name, rows in (("old.jsonl", old), ("new.jsonl", new)):
            shuffled = random.Random(name).sample(rows, len(rows))
            (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in shuffled))
        code = main(["compare", "old.jsonl", "new.jsonl", "--json=out.json"])
        return code, json.loads((tmp_path / "out.json").read_text())["tests"][0] if code < 2 else None

    return run


@pytest.mark.parametrize(("cost", "code", "verdict"), [(1, 0, "pass"), (1.1, 1, "regressed")])
def test_lines_in_any_order_are_judged_as_pairs(compare, tmp_path, cost, code, verdict):
    found, entry = compare(lines(), lines(cost))
    assert (found, entry["verdict"], entry["notes"]) == (code, verdict, [])
    assert entry["paired"] == {"pairs": 3, "against": "old.jsonl"}
    assert "in 3 pairs" in entry["message"]
    assert run_file.read(tmp_path / "out.json").tests[0].paired.pairs == 3


def test_what_has_no_partner_is_left_out_and_counted(compare, capsys):
    _, entry = compare(lines(processes="abc"), lines(processes="bc", turns=range(1, 6)) + lines(9, "d"))
    assert (entry["verdict"], entry["paired"]["pairs"]) == ("pass", 2)
    assert "8 old and 6 new generations" in capsys.readouterr().out


@pytest.mark.parametrize(
    "new",
    [lines(turns=range(6, 12)), [row | {"turn": None} for row in lines()]],
    ids=["other turns", "no turns"],
)
def test_sides_with_nothing_in_common_are_not_pairs(compare, capsys, new):
    assert "paired" not in compare(lines(), new)[1]
    assert "not compared in pairs" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(("cost", "verdict"), [(1, "pass"), (1.15, "regressed")])
@pytest.mark.parametrize(("old", "new"), [("abc", "xyz"), ("abc", "abcde"), ("uvwxyz", "abcd")])
def test_any_workers_of_a_crew_are_judged_turn_by_turn(compare, tmp_path, old, new, cost, verdict):
    def crew(names, cost):
        return [row | {"process": name} for name in names for row in lines(cost, "a", range(2))]

    _, entry = compare(crew(old, 1), crew(new, cost))
    assert (entry["verdict"], entry["notes"], entry["paired"]["pairs"]) == (verdict, [], min(len(old), len(new)))
    assert len(run_file.read(tmp_path / "out.json").tests[0].measurement.processes) == len(new)


def test_the_turns_of_run_files_pair_with_nothing(compare, tmp_path):
    compare(lines(), lines())
    main(["compare", "out.json", "out.json", "--json=again.json"])
    assert run_file.read(tmp_path / "again.json").tests[0].paired is None


def test_cpu_times_are_kept(compare):
    _, entry = compare(lines(), [row | {"cpu_s": 0.1, "queued_s": 0.002} for row in lines()])
    assert entry["measurement"]["processes"][0]["trials"][0].items() >= {"cpu_us": 100_000, "queued_us": 2000}.items()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "turn 0 twice"),
        ({"turn": None}, "only some lines"),
        ({"turn": -1}, "turn"),
        ({"turn": 7.5}, "turn"),
        ({"turn": 7, "queued_s": float("nan")}, "queued_s"),
    ],
)
def test_bad_lines_are_refused(compare, capsys, fields, words):
    assert compare(lines(), [*lines(), lines()[0] | fields])[0] == 2
    assert words in capsys.readouterr().err
