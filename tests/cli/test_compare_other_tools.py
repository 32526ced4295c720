import json
import shutil
from pathlib import Path

import pytest

from pytest_llmperf.cli import main

DATA = Path(__file__).parents[1] / "data" / "other-tools"
RUN = json.loads((DATA / "vllm-appended.jsonl").read_text().splitlines()[0]) | {"latencies": []}
SAMPLES = ["vllm-detailed.json", "guidellm-sweep.json", "aiperf-rate", "llama-bench-1.json", "exllamav2.log"]


@pytest.fixture
def compare(tmp_path):
    def run(old, new):
        code = main(["compare", str(old), str(new), f"--json={tmp_path / 'out.json'}"])
        tests = json.loads((tmp_path / "out.json").read_text())["tests"] if code < 2 else []
        return code, {test["name"]: test["verdict"] for test in tests}

    return run


@pytest.fixture
def side(tmp_path):
    def write(name, slower=1.0, tag="", **changes):
        (tmp_path / name).mkdir(exist_ok=True)
        for number in range(5):
            times = {key: RUN[key] * slower * (1 + number / 500) for key in ("median_ttft_ms", "median_tpot_ms")}
            (tmp_path / name / f"{tag}{number}.json").write_text(json.dumps(RUN | times | changes))
        return tmp_path / name

    return write


@pytest.mark.parametrize(("slower", "code", "verdict"), [(1, 0, "pass"), (1.3, 1, "regressed")])
def test_folders_are_judged(compare, side, slower, code, verdict):
    assert compare(side("old"), side("new", slower)) == (code, {"2 a second, 6 requests": verdict})


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({"request_rate": 1.5}, "new"),
        ({"max_concurrency": 2}, "new"),
        ({"burstiness": 5}, "new"),
        ({"completed": 3, "total_input_tokens": 48, "total_output_tokens": 24}, "new"),
        ({"median_ttft_ms": 0}, "new"),
        ({"total_output_tokens": 45}, "stale"),
        ({"total_output_tokens": 96}, "stale"),
        ({"total_input_tokens": 84}, "stale"),
        ({"total_output_tokens": 12}, "regressed"),
        ({"completed": 0, "failed": 6, "request_throughput": 0}, "invalid"),
    ],
)
def test_other_work_never_passes(compare, side, changes, verdict):
    code, verdicts = compare(side("old"), side("new", **changes))
    assert (code, *verdicts.values()) == (1, verdict)


def test_two_tools_are_not_compared(compare):
    assert compare(DATA / "guidellm-users.json", DATA / "aiperf-users") == (1, {"4 users, 24 requests": "new"})


def test_the_rates_that_a_sweep_chose_are_left_out(compare, tmp_path, capsys):
    (tmp_path / "new").write_text((DATA / "guidellm-sweep.json").read_text().replace('"rate": 0.55', '"rate": 0.6'))
    code, verdicts = compare(DATA / "guidellm-sweep.json", tmp_path / "new")
    assert (code, list(verdicts)) == (0, ["1 user, 6 requests", "512 users, 6 requests"])
    assert "give folders of three to five runs" in capsys.readouterr().out


def test_each_figure_has_its_own_title_and_no_unknown_machine_is_allowed_for(compare, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    compare(DATA / "llama-bench-1.json", DATA / "llama-bench-2.csv")
    text = capsys.readouterr().out
    assert "  call        937 ms (22% faster, adjusted for noise)" in text
    assert "for the machine" not in text


def test_only_the_same_work_is_pooled(compare, side):
    side("old", tag="long", total_input_tokens=6 * 512)
    side("new", 1.3, tag="long", total_input_tokens=6 * 512)
    assert compare(side("old"), side("new"))[1] == {
        "2 a second, 6 requests, about 16 prompt tokens": "pass",
        "2 a second, 6 requests, about 512 prompt tokens": "regressed",
    }


def test_another_model_is_noted(compare, side, capsys):
    assert compare(side("old"), side("new", model_id="/models/small.gguf"))[0] == 0
    assert "The model is now small.gguf, and was m." in capsys.readouterr().out


def test_a_folder_counts_each_run_once(compare, tmp_path):
    folder = tmp_path / "runs"
    for name in ("aiperf-users", "aiperf-rate"):
        shutil.copytree(DATA / name, folder / name)
        (folder / name / "inputs.json").write_text("{}")
    for path in (*DATA.glob("llama-bench-[12].*"), DATA / "README.md"):
        shutil.copy(path, folder)
    shutil.copy(DATA / "llama-bench-1.json", folder / "copy.json")
    (folder / "console.log").write_text("==== Serving Benchmark Result ====")
    assert compare(folder, folder)[0] == 0
    tests = json.loads((tmp_path / "out.json").read_text())["tests"]
    counts = {(test["id"], len(test["measurement"]["processes"])) for test in tests}
    assert (len(tests), counts) == (7, {("aiperf", 1), ("llama-bench", 2)})


def test_a_folder_with_no_results_or_a_damaged_one_is_refused(compare, side, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    (side("cut") / "3.json").write_text("")
    assert [compare(side("old"), tmp_path / name)[0] for name in ("empty", "cut", ".")] == [2, 2, 2]
    errors = capsys.readouterr().err.splitlines()
    for error, words in zip(errors, ("no results in it", "3.json: not the result", "another folder"), strict=True):
        assert words in error


def report(path, folder):
    outputs = {name: folder / f"report.{name}" for name in ("html", "markdown", "csv", "json")}
    assert main(["report", str(path), *(f"--{name}={each}" for name, each in outputs.items())]) == 0
    return [each.read_text("utf-8") for each in outputs.values()]


@pytest.mark.parametrize("name", SAMPLES)
def test_a_report_shows_it_and_its_json_can_be_compared(compare, tmp_path, name):
    texts = report(DATA / name, tmp_path)
    assert all(name.partition("-")[0].replace("exllamav2.log", "curve") in text for text in texts)
    verdicts = compare(tmp_path / "report.json", DATA / name)[1]
    # The others have too few requests or repetitions to rule a slowdown out.
    steady = {"llama-bench-1.json": ["pp32"], "exllamav2.log": [None]}.get(name, [])
    assert verdicts == dict.fromkeys(verdicts, "inconclusive") | dict.fromkeys(steady, "pass")
    entries = json.loads((tmp_path / "out.json").read_text())["tests"]
    judged = [each for entry in entries for each in entry["metrics"].values() if each["verdict"]]
    assert judged
    assert all(each["value"] == each["baseline"] and abs(each["change"] or 0) < 1e-9 for each in judged)


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("vllm-detailed.json", {'"m"': '"https://h/v1?k=SECRET"', '"..."': '"SECRET"', "Server disc": "SECRET"}),
        ("guidellm-users.json", {'"m"': '"/home/SECRET/m"', "/v1/chat": "SECRET"}),
        ("aiperf-rate/profile_export_aiperf.json", {'"m"': r'"C:\\SECRET\\m"', "exceeds": "SECRET", "Bad": "SECRET"}),
        ("llama-bench-1.json", {"smollm2": "/SECRET/m", "layer": "SECRET", "auto": "SECRET", "3c585b3": "SECRET"}),
    ],
)
def test_no_text_address_or_path_is_passed_on(compare, tmp_path, capsys, file, changes):
    text = (DATA / file).read_text()
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    (tmp_path / "new").write_text(text)
    assert compare(DATA / file, tmp_path / "new")[0] == 0
    written = [*report(tmp_path / "new", tmp_path), (tmp_path / "out.json").read_text(), *capsys.readouterr()]
    assert "SECRET" not in "".join(written)
