"""Each reader on a file of its tool, against the summary that the tool wrote or printed."""

import json
import re
import shutil
from pathlib import Path
from statistics import mean, stdev

import pytest

from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.formulas import decode_speed, speeds_by_depth
from pytest_llmperf.records.metrics import summarize
from pytest_llmperf.store import input_file

DATA = Path(__file__).parents[1] / "data" / "other-tools"
SUMMARY = "profile_export_aiperf.json"


def read(path):
    return {each.name: each for each in input_file.read(DATA / path).measurements}


def sample(name):
    return (DATA / name).read_text("utf-8")


def assert_figures(measurement, rel=1e-4, **expected):
    found = summarize(measurement)
    assert {name: found[name] for name in expected} == {
        name: each and pytest.approx(each, rel=rel) for name, each in expected.items()
    }


def assert_slices_agree(measurement):
    """They come from the single requests, and the whole from the summary."""
    (process,) = measurement.processes
    whole, slices = process.under_load, [trial.under_load for trial in process.trials]
    assert len(slices) == 5
    assert (sum(each.answered for each in slices), sum(each.tokens for each in slices)) == (
        whole.answered,
        whole.tokens,
    )
    for name in ("ttft_s", "latency_s", "tokens_per_second"):
        assert min(getattr(each, name) for each in slices) <= getattr(whole, name)
        assert max(getattr(each, name) for each in slices) >= getattr(whole, name)


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "saved").write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        return tmp_path / "saved"

    return save


@pytest.mark.parametrize("dropped", ["^$", "median_|p95_", "median_|p95_|latencies|failed"])
def test_vllm_gives_what_it_printed_from_its_summary_or_its_requests(saved, dropped):
    run = {key: each for key, each in json.loads(sample("vllm-detailed.json")).items() if not re.match(dropped, key)}
    measurement = read(saved(run))["4 users, 24 requests"]
    assert_figures(measurement, ttft_s=0.42594, ttft_p95_s=0.49101, error_rate=3 / 24)
    assert_figures(measurement, 2e-3, latency_s=0.993, latency_p95_s=1.1317, tokens_per_second=1e3 / 91.97)
    assert_figures(measurement, 2e-3, requests_per_second=3.54, output_tokens_per_second=28.13)
    assert_slices_agree(measurement)


def test_vllm_without_details_says_what_it_lacks():
    at_a_rate, alone = (json.loads(line) for line in sample("vllm-appended.jsonl").splitlines())
    found = read("vllm-appended.jsonl")
    assert_figures(found["2 a second, 6 requests"], ttft_s=at_a_rate["median_ttft_ms"] / 1e3, latency_s=0.30229)
    # A failed request's latency is listed as 0, and nothing says which one that is.
    assert_figures(found["1 user, 6 requests"], latency_s=None, requests_per_second=alone["request_throughput"])
    assert found["1 user, 6 requests"].notes[0].startswith("The file cannot show: latency, first token p95")


def test_guidellm():
    measurement = read("guidellm-users.json")["4 users, 24 requests"]
    assert_figures(measurement, 1e-3, ttft_s=1.4622, ttft_p95_s=3.7615, tokens_per_second=1e3 / 208.4, error_rate=0)
    assert_figures(measurement, latency_s=3.1076, latency_p95_s=5.6535, requests_per_second=1.12827)
    assert_figures(measurement, output_tokens_per_second=9.0262)
    assert_slices_agree(measurement)


@pytest.mark.parametrize("file", ["", SUMMARY, "profile_export.jsonl"])
@pytest.mark.parametrize(("run", "name"), [("users", "4 users, 24 requests"), ("rate", "1 a second, 6 requests")])
def test_aiperf(run, name, file):
    theirs = json.loads(sample(f"aiperf-{run}/{SUMMARY}"))
    assert_figures(
        read(f"aiperf-{run}/{file}")[name],
        ttft_s=theirs["time_to_first_token"]["p50"] / 1e3,
        latency_s=theirs["request_latency"]["p50"] / 1e3,
        latency_p95_s=theirs["request_latency"]["p95"] / 1e3 if run == "users" else None,
        tokens_per_second=1e3 / theirs["inter_token_latency"]["p50"],
        requests_per_second=theirs["request_throughput"]["avg"],
        output_tokens_per_second=theirs["output_token_throughput"]["avg"],
        error_rate=theirs["request_error_rate"]["avg"] / 100,
    )


def test_aiperfs_requests_leave_out_the_warm_up_and_need_their_summary(tmp_path):
    assert_slices_agree(*read("aiperf-users").values())
    requests = Path(shutil.copy(DATA / "aiperf-users" / "profile_export.jsonl", tmp_path))
    with pytest.raises(InputError, match=f"Keep {SUMMARY} beside them"):
        read(requests)
    shutil.copy(DATA / "aiperf-rate" / SUMMARY, tmp_path)
    with pytest.raises(InputError, match="does not hold the requests that"):
        read(requests)


@pytest.mark.parametrize("file", ["1.json", "1.md", "2.jsonl", "2.csv"])
def test_llama_bench_has_its_mean_and_deviation_in_each_form(file):
    first_run, second_run = json.loads(sample("llama-bench-1.json")), sample("llama-bench-2.jsonl").splitlines()
    found = read(f"llama-bench-{file}")
    names = ["pp32", "tg8", "pp16+tg4", "pp32 @ d32", "tg8", "pp16+tg4 @ d32"]
    assert [found[name].kind for name in names[:3]] == ["stream", "sweep", "call"]
    for name, row in zip(names, first_run if file[0] == "1" else map(json.loads, second_run), strict=True):
        (process,) = found[name].processes
        if row["n_prompt"]:
            speeds = [(row["n_prompt"] + row["n_gen"]) / trial.seconds for trial in process.trials]
        else:
            speeds = [decode_speed(process, trial) for trial in process.trials if trial.depth == row["n_depth"]]
        assert (mean(speeds), stdev(speeds)) == pytest.approx((row["avg_ts"], row["stddev_ts"]), abs=0.01)


def test_llama_bench_rows_with_other_settings_stay_apart_and_appended_runs_are_processes(saved):
    table = sample("llama-bench-settings.md")
    found = read(saved(f"load_backend: loaded, as usual\n{table}\n{table.replace('.29', '.5').replace('.21', '.5')}"))
    assert {name: len(each.processes) for name, each in found.items()} == {
        "tg4, flash_attn=0": 2,
        "tg4, flash_attn=1": 2,
    }
    assert len(read(saved(table.replace(" fa ", " unheard_of ")))) == 2


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("vllm-appended.jsonl", "```json\n{}\n```\n".format),
        ("llama-bench-1.json", "ggml_cuda_init: found 1 CUDA devices:\n{}".format),
        ("llama-bench-1.md", lambda text: text.replace("±", "┬▒")),
        (
            "llama-bench-2.csv",
            lambda text: re.sub(r"(?<=\d)\.(?=\d{6})", ",", text.replace('","', '";"').replace(",", ";")),
        ),
        ("llama-bench-2.csv", lambda text: f"{text}Total{',' * 33}96,24,96,,1,1,200,20\n"),
    ],
    ids=["fence", "log", "console", "decimal-commas", "totals"],
)
def test_a_file_as_people_save_it(saved, file, change):
    clean, changed = read(file), read(saved(change(sample(file))))
    assert [each.processes for each in changed.values()] == [each.processes for each in clean.values()]


def test_exllamav2s_log_is_a_curve(saved):
    log = "loading\n" * 50 + sample("exllamav2.log") + " ** Position  1024 +   1 tokens:   30.0000 t/s\n"
    speeds = speeds_by_depth(read(saved(log))[None].processes)
    curve = speeds_by_depth(read("../depth-curve-34b.csv")[None].processes)
    assert speeds == dict(list(curve.items())[:8])
    assert speeds[128] == pytest.approx(31.6137)


@pytest.mark.parametrize(
    ("content", "tool"),
    [
        ({"machine_info": {}, "benchmarks": []}, "pytest-benchmark"),
        ({"results": [{"command": "x", "times": [1]}]}, "hyperfine"),
        ({"request_throughput": {}, "input_config": {}}, "GenAI-Perf"),
        ({"completed": 1, "total_output_tokens_retokenized": 1}, "SGLang"),
        ({"results_ttft_s_mean": 1}, "Ray's LLMPerf"),
        ([{"number_output_tokens": 1, "end_to_end_latency_s": 1}], "Ray's LLMPerf"),
        ({"metrics": {"http_req_duration": {}}}, "k6"),
        ("==== Serving Benchmark Result ====\n", "vLLM"),
        ("Run Info,Run Info,Benchmark\n", "guidellm's CSV"),
        ("Metric,avg,min,max,sum\n", "aiperf"),
    ],
)
def test_another_known_tool_is_named(saved, content, tool):
    with pytest.raises(InputError, match=f"{tool}.*, which llmperf does not read"):
        read(saved(content))


@pytest.mark.parametrize(
    ("file", "old", "new", "problem"),
    [
        ("vllm-appended.jsonl", '"completed": 5', '"completed": -5', r"line 2: Expected `int` >= 0 at \.completed"),
        ("vllm-appended.jsonl", "59.99390299996321", "NaN", r"line 2: .* at \.median_ttft_ms"),
        ("vllm-detailed.json", "}", "", "vllm bench serve's result, but not valid JSON"),
        ("vllm-detailed.json", "null", "[" * 100_000, "too deep"),
        ("guidellm-users.json", '"strategy"', '"args"', "missing required field `strategy`.* a current guidellm"),
        ("guidellm-users.json", '"concurrent"', '"trace"', "set neither by users nor by a rate"),
        (f"aiperf-users/{SUMMARY}", '"ms"', '"us"', r"line \d\d?: .*unit"),
        (f"aiperf-users/{SUMMARY}", '"was_cancelled": false', '"was_cancelled": true', "was cancelled"),
        ("llama-bench-2.jsonl", '"n_gen": 8', '"n_gen": 0', "line 2: a test has no tokens"),
        ("llama-bench-2.csv", ',"9.023406"', "", "line 3: llama-bench's row has 40 cells"),
        ("llama-bench-1.md", "14.94", "fast", "line 4: llama-bench's row should end like"),
        ("exllamav2.log", "31.6137 t/s", "31.", "line 5: not like `Position"),
    ],
    ids=lambda value: value[:20],
)
def test_damage_is_named_with_its_place(saved, file, old, new, problem):
    with pytest.raises(InputError, match=problem):
        read(saved(sample(file).replace(old, new)))
