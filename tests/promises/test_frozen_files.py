"""Files that a release wrote keep opening, whole, and keep their meaning. Never edit a sample to make a test pass."""

import json
from pathlib import Path

import msgspec
import pytest
from record_samples import ON_THE_INJECTED_CLOCK, SLOWER

from pytest_llmperf.cli import main
from pytest_llmperf.machine.packages import digest
from pytest_llmperf.records.formulas import speeds_by_depth
from pytest_llmperf.records.metrics import summarize
from pytest_llmperf.store import baseline_file, input_file, run_file
from pytest_llmperf.store.baseline_folder import Store
from pytest_llmperf.store.documents import FORMAT
from support import paced_backend

FOLDERS = [Path(__file__).parent / f"format-{number}" for number in range(1, FORMAT + 1)]
FIRST = FOLDERS[0]
BASELINES = [path for folder in FOLDERS for path in sorted(folder.glob("baselines/[!_]*/*.json"))]
each_format = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def load(path):
    return json.loads(path.read_text("utf-8"))


def leaves(value, place=()):
    if isinstance(value, dict | list | tuple) and value:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {at: leaf for key, item in items for at, leaf in leaves(item, (*place, key)).items()}
    return {place: None if value in ({}, [], ()) else value}


def assert_holds_all_of(record, document):
    """An empty value may since have got a default."""
    kept = leaves(msgspec.to_builtins(record))
    written = {at: leaf for at, leaf in leaves(document).items() if at[0] not in ("format", "summary")}
    assert {at: leaf for at, leaf in written.items() if leaf is not None and kept.get(at) != leaf} == {}


def assert_same_figures(entry, frozen):
    """A better rule may judge a close case otherwise, so a verdict is held only where it leaves no choice."""
    assert entry.keys() >= frozen.keys()
    assert entry["stages"] == frozen["stages"]
    if frozen["verdict"] in ("new", "stale", "invalid"):
        assert (entry["verdict"], entry["reason"]) == (frozen["verdict"], frozen["reason"])
    for name, figures in frozen["metrics"].items():
        assert entry["metrics"][name].keys() >= figures.keys()
        if name != "load_s":  # The one figure that is not on the injected clock.
            for key in ("value", "baseline", "tolerance"):
                assert entry["metrics"][name][key] == (figures[key] and pytest.approx(figures[key], rel=1e-3))
        if figures["verdict"] and is_clear(figures):
            assert entry["metrics"][name]["verdict"] == figures["verdict"]
    if frozen["curve"]:
        for point, then in zip(entry["curve"]["points"], frozen["curve"]["points"], strict=True):
            assert point == [each and pytest.approx(each, rel=1e-3) for each in then]


def is_clear(figures):
    """Unchanged, or beyond the tolerance by a third."""
    larger, smaller = sorted((figures["value"], figures["baseline"]), reverse=True)
    return larger == smaller or larger > smaller * (1.33 + figures["tolerance"])


def compare(old, new, tmp_path):
    code = main(["compare", str(old), str(new), f"--json={tmp_path / 'out.json'}"])
    return code, {(entry["id"], entry["name"]): entry for entry in load(tmp_path / "out.json")["tests"]}


def test_the_samples_are_there():
    assert len([path for path in BASELINES if FIRST in path.parents]) == 9


@pytest.mark.parametrize("path", BASELINES, ids=lambda path: path.stem)
def test_a_baseline_is_found_opens_whole_and_gives_its_figures(path):
    baseline, document, store = baseline_file.read(path), load(path), Store(path.parents[1])
    assert store.path(baseline.key, baseline.machine) == path
    assert_holds_all_of(baseline, document)
    figures = summarize(baseline)
    assert {name: figures[name] for name in document["summary"]} == pytest.approx(document["summary"], rel=5e-4)
    assert digest(store.packages(baseline.environment)) == baseline.environment


@each_format
def test_a_run_opens_whole(folder):
    assert_holds_all_of(run_file.read(folder / "run.json"), load(folder / "run.json"))


@each_format
def test_a_run_is_judged_again_on_the_same_figures(folder, tmp_path):
    paths = {baseline_file.read(path).key: path for path in folder.glob("baselines/sample/*.json")}
    for frozen in load(folder / "run.json")["tests"]:
        key = frozen["id"], frozen["name"]
        _, entries = compare(paths.get(key, FIRST / "old.jsonl"), folder / "run.json", tmp_path)
        assert_same_figures(entries[key], frozen)


@each_format
def test_the_same_tests_get_the_same_figures_and_clear_verdicts_from_the_old_baselines(folder, project):
    paced_backend.install(project)
    project.write(ON_THE_INJECTED_CLOCK)
    project.check("--llmperf-machine=sample", f"--llmperf-baselines={folder / 'baselines'}", CURVE="new.csv", **SLOWER)
    for entry, frozen in zip(project.entries, load(folder / "run.json")["tests"], strict=True):
        assert_same_figures(entry, frozen)
    assert (project.path / "new.csv").read_text() == (folder / "new.csv").read_text()


@each_format
def test_a_run_is_reported(folder, tmp_path):
    outputs = {name: tmp_path / name for name in ("html", "markdown", "csv")}
    assert main(["report", str(folder / "run.json"), *(f"--{name}={path}" for name, path in outputs.items())]) == 0
    for path in outputs.values():
        assert "race/slow" in path.read_text("utf-8")


def test_timings(tmp_path):
    lines = [json.loads(line) for line in (FIRST / "old.jsonl").read_text().splitlines()]
    (measurement,) = input_file.read(FIRST / "old.jsonl").measurements
    read = [(each.prompt_tokens, trial) for each in measurement.processes for trial in each.trials]
    assert [(tokens, list(trial.token_times_s), trial.probe_us / 1e6) for tokens, trial in read] == [
        (line["prompt_tokens"], line["token_times_s"], line["host_probe_s"]) for line in lines
    ]
    code, entries = compare(FIRST / "old.jsonl", FIRST / "new.jsonl", tmp_path)
    speed = entries["padded_batch", None]["metrics"]["tokens_per_second"]
    assert (code, speed["verdict"]) == (1, "regressed")
    assert (speed["baseline"], speed["value"]) == pytest.approx((50.4, 39.0), abs=0.05)


def test_curves(tmp_path):
    rows = [line.split(",") for line in (FIRST / "old.csv").read_text().splitlines()[1:]]
    (measurement,) = input_file.read(FIRST / "old.csv").measurements
    assert speeds_by_depth(measurement.processes) == pytest.approx(
        {int(row[0]): float(row[2]) for row in rows}, rel=1e-4
    )
    code, entries = compare(FIRST / "old.csv", FIRST / "new.csv", tmp_path)
    assert (code, entries["curve", None]["curve"]["worse"]) == (1, [4000, 6000])
