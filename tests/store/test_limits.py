"""Each stated limit, on each reader that it applies to."""

import json
import os
import re
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from pytest_llmperf.machine import text_files
from pytest_llmperf.records import limits
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.store import baseline_file, baseline_folder, environment_file, history, input_file, run_file
from pytest_llmperf.store.baseline_folder import Store
from pytest_llmperf.store.last_runs import LastRuns
from support.records import PACKAGES, baseline, process

TRIAL = {"waits_us": [1]}
LINE = {"test": "chat", "process": "a", "token_times_s": [1]}
READERS = {
    "baseline": baseline_file.read,
    "environment": environment_file.read,
    "run": run_file.read,
    "last run": lambda path: list(LastRuns(path.parents[2])),
    "side": input_file.read,
}


@pytest.fixture
def path(tmp_path):
    (tmp_path / ".llmperf/runs").mkdir(parents=True)
    return tmp_path / ".llmperf/runs/file.json"


def nested(levels):
    return "[" * levels + "]" * levels


@pytest.mark.parametrize("reader", READERS)
def test_file_size(path, reader):
    with path.open("wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match=r"file\.json: larger than the limit of 256 MiB"):
        READERS[reader](path)


@pytest.mark.parametrize("start", [b"", b"{\n", b"depth,tokens_per_second\n"], ids=["timings", "document", "curve"])
def test_an_endless_pipe_is_held_to_the_file_size(path, monkeypatch, start):
    def pour():
        with suppress(BrokenPipeError), path.open("wb") as pipe:
            pipe.write(start)
            while True:
                pipe.write(b" " * 4000 + b"\n")

    monkeypatch.setattr(text_files, "MAX_FILE_BYTES", 2**20)
    os.mkfifo(path)
    threading.Thread(target=pour, daemon=True).start()
    with pytest.raises(InputError, match="larger than the limit of 1 MiB"):
        input_file.read(path)


def test_a_baseline_that_could_not_be_read_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(baseline_folder, "MAX_FILE_BYTES", 2**20)
    with pytest.raises(InputError, match="would pass the limit of 1 MiB"):
        Store(tmp_path).save(baseline(processes=(process(count=20_000),)), PACKAGES)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("reader", READERS)
def test_nesting(path, reader):
    whole = {"format": 1, "id": "t", "processes": [{"trials": [TRIAL]}], "packages": {}, "tests": [], "s": "[" * 99}
    start = json.dumps(whole)[:-1]
    path.write_text(f'{start},\n"extra": {nested(63)}}}')
    READERS[reader](path)
    for levels in (64, 100_000):
        path.write_text(f'{start},\n"extra": {nested(levels)}}}')
        with pytest.raises(InputError, match="line 2: nested more than the limit of 64 levels"):
            READERS[reader](path)


def with_process(**fields):
    return {"processes": [{"trials": [TRIAL], **fields}]}


@pytest.mark.parametrize(
    ("make", "most"),
    [
        (lambda count: {"processes": [{"trials": [TRIAL]}] * count}, 1_000),
        pytest.param(lambda count: with_process(trials=[TRIAL] * count), 100_000, marks=pytest.mark.slow),
        pytest.param(lambda count: with_process(unseen=[TRIAL] * count), 100_000, marks=pytest.mark.slow),
        (lambda count: with_process(trials=[{"waits_us": [1] * count}]), 1_000_000),
        (lambda count: with_process(trials=[{**TRIAL, "stages_us": dict.fromkeys(range(count), 1)}]), 100),
        (lambda count: with_process(trials=[{**TRIAL, "depth": count}]), 10_000_000),
        (lambda count: with_process(batch_size=count), 65_536),
    ],
    ids=["processes", "trials", "unseen", "tokens", "stages", "depth", "batch"],
)
def test_counts_in_a_baseline_and_in_a_run(path, make, most):
    path.write_text(json.dumps({"format": 1, "id": "t", **make(most)}))
    assert baseline_file.read(path).processes
    measurement = {"id": "t", **make(most + 1)}
    entry = {"id": "t", "name": None, "verdict": "new", "reason": "", "message": "", "metrics": {}, "tolerances": {}}
    for read, document in [
        (baseline_file.read, measurement),
        (run_file.read, {"tests": [{**entry, "measurement": measurement}]}),
    ]:
        path.write_text(json.dumps({"format": 1, **document}))
        with pytest.raises(InputError, match=f"<= {most} at .*processes"):
            read(path)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: [{**LINE, "process": name} for name in range(1_001)], "line 1001: past the limit.*1,000 processes"),
        (lambda: [LINE] * 100_001, "line 100001: past the limit.*100,000 lines"),
        (lambda: [{**LINE, "token_times_s": [1] * 1_000_001}], "line 1: .*length <= 1000000"),
        (lambda: [{**LINE, "prompt_tokens": 10_000_001}], "line 1: .*<= 10000000"),
        (lambda: [{**LINE, "token_times_s": [86_401]}], "line 1: .*within a day"),
        (lambda: [LINE, {**LINE, "extra": json.loads(nested(64))}], "line 2: nested more than the limit of 64"),
    ],
    ids=["processes", "trials", "tokens", "prompt", "time", "nesting"],
)
def test_timings(path, make, words):
    path.write_text("\n".join(map(json.dumps, make())))
    with pytest.raises(InputError, match=words):
        input_file.read(path)


def test_depths_of_a_curve(path):
    path.write_text("depth,new_tokens,tokens_per_second\n" + "".join(f"{depth},2,30\n" for depth in range(10_001)))
    with pytest.raises(InputError, match="line 10002: a curve holds at most 10,000 depths"):
        input_file.read(path)


def test_history_passes_over_the_versions_that_cannot_be_read(tmp_path, monkeypatch):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
        subprocess.run(["git", *identity, *arguments], cwd=tmp_path, check=True, capture_output=True)

    monkeypatch.setattr(history, "MAX_FILE_BYTES", 50_000)
    path = Store(tmp_path).save(baseline(), PACKAGES)
    text = path.read_text().replace('"format": 1,', '"format": 1, "accepted": "WHY", "extra": 0,')
    git("init")
    for content in [
        text.replace("WHY", "first").encode(),
        (text + " " * 50_000).encode(),
        text.replace('"extra": 0', f'"extra": {nested(64)}').encode(),
        text.encode("utf-16")[:-1],
        text.replace("WHY", "saved on Windows").encode("utf-16"),
    ]:
        path.write_bytes(content)
        git("add", ".")
        git("commit", "-m", "A version")
    found = [(version.baseline.accepted, version.packages) for version in history.versions(tmp_path, [path])]
    assert found == [("first", PACKAGES), ("saved on Windows", PACKAGES)]


def test_the_manual_states_every_limit():
    table = (Path(__file__).parents[2] / "docs/formats.md").read_text().partition("## Limits")[2].partition("\n## ")[0]
    in_the_code = {name: value for name, value in vars(limits).items() if name.startswith("MAX_")}
    in_the_code["MAX_FILE_BYTES"] //= 2**20
    in_the_code["MAX_UNASKED_BYTES"] //= 2**20
    in_the_code["MAX_WAIT_US"] //= 3600 * 10**6
    in_the_code["MAX_KEPT_BYTES"] //= 2**30
    stated = [int(figure.replace(",", "")) for figure in re.findall(r"\| ([\d,]+)[ \w]*\|$", table, re.MULTILINE)]
    assert sorted(stated) == sorted(in_the_code.values())
