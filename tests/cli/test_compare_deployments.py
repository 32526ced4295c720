"""Folders that hold the runs of several deployments."""

import json
from pathlib import Path

import pytest

from pytest_llmperf.cli import main

DATA = Path(__file__).parents[1] / "data" / "other-tools"


def vllm(token_ms, **fields):
    run = json.loads((DATA / "vllm-appended.jsonl").read_text().splitlines()[0])
    return run | {"latencies": [], "median_tpot_ms": token_ms} | fields


def guidellm(token_ms, config=None, **backend):
    report = json.loads((DATA / "guidellm-users.json").read_text())
    (benchmark,) = report["benchmarks"]
    benchmark["config"]["backend"] |= backend
    benchmark["metrics"]["inter_token_latency_ms"]["successful"]["median"] = token_ms
    del benchmark["requests"]
    return report | {"config": config or {}}


def aiperf(token_ms, **config):
    summary = json.loads((DATA / "aiperf-users" / "profile_export_aiperf.json").read_text())
    summary["input_config"] |= config
    summary["inter_token_latency"]["p50"] = token_ms
    return summary


def llama_bench(token_ms, **fields):
    row = json.loads((DATA / "llama-bench-1.json").read_text())[0]
    return row | {"n_prompt": 0, "n_gen": 8, "n_depth": 0, "samples_ts": [1e3 / token_ms] * 5} | fields


@pytest.fixture
def compare(tmp_path):
    def run(file, old, new):
        """`file` takes a token's time, the deployment's number, and the run's."""
        for side, times_ms in (("old", old), ("new", new)):
            (tmp_path / side).mkdir()
            for tp, token_ms in times_ms.items():
                for n in range(3):
                    (tmp_path / side / f"{tp}-{n}.json").write_text(json.dumps(file(token_ms * (1 + n / 500), tp, n)))
        code = main(["compare", str(tmp_path / "old"), str(tmp_path / "new"), f"--json={tmp_path / 'out.json'}"])
        return code, json.loads((tmp_path / "out.json").read_text())["tests"]

    return run


APART = {
    "label=tp4": lambda ms, tp, n: vllm(ms, label=f"tp{tp}", date=f"2026123{n}-060031"),
    ", label=tp4": lambda ms, tp, n: vllm(ms, label=f"tp{tp}-run{n}"),
    "backend=openai-chat": lambda ms, tp, n: vllm(ms, backend={1: "vllm", 2: "openai", 4: "openai-chat"}[tp]),
    "tp=4": lambda ms, tp, n: vllm(ms, tp=str(tp), run=str(n), seed=str(n), api_key=f"{tp}{n}"),
    "tensor_parallel_size=4": lambda ms, tp, n: vllm(ms, run_number=n, tensor_parallel_size=tp),
    "other=sha256:": lambda ms, tp, n: vllm(ms, model_id=f"/models/{tp}-bit/final"),
    ", tp=4": lambda ms, tp, n: guidellm(ms, {"metadata": {"labels": {"tp": str(tp), "trial": str(n)}}}),
    "address=sha256:": lambda ms, tp, n: guidellm(ms, target=f"http://127.0.0.1:800{tp}"),
    ", other=sha256:": lambda ms, tp, n: guidellm(ms, extras={"body": {"n": tp, "seed": n}}),
    ", address=sha256:": lambda ms, tp, n: aiperf(ms, endpoint={"urls": [f"http://127.0.0.1:800{tp}"]}),
    "requests, other=": lambda ms, tp, n: aiperf(ms, datasets=[{"images": {"batch_size": tp}, "random_seed": n}]),
    "tg8, other=": lambda ms, tp, n: llama_bench(ms, gpu_info=f"GPU {tp}"),
    "build=aaaaaa4": lambda ms, tp, n: llama_bench(ms, build_commit=f"aaaaaa{tp}"),
}


@pytest.mark.parametrize("name", APART)
def test_a_slower_deployment_is_not_hidden_among_others(compare, name):
    code, tests = compare(APART[name], {1: 20, 2: 14, 4: 7}, {1: 20, 2: 14, 4: 14})
    assert (code, sorted(test["verdict"] for test in tests)) == (1, ["pass", "pass", "regressed"])
    assert [name in test["name"] for test in tests if test["verdict"] == "regressed"] == [True]


@pytest.mark.parametrize(
    ("file", "note"),
    [
        (lambda ms, tp, n: vllm(ms, label=f"run{n}", version=f"0.{round(ms)}.0", start_time=f"{ms}"), None),
        (lambda ms, tp, n: vllm(str(ms), version=f"0.{round(ms)}.0", duration=str(n), mean_itl_ms=str(ms)), None),
        (lambda ms, tp, n: guidellm(ms, target=f"http://127.0.0.1:4000{n}"), "another address"),
        (lambda ms, tp, n: llama_bench(ms, build_commit=f"aaaaaa{n}"), "another build"),
    ],
)
def test_the_runs_of_one_deployment_stay_pooled(compare, file, note):
    code, (test,) = compare(file, {1: 10}, {1: 13})
    assert (code, test["verdict"], len(test["measurement"]["processes"])) == (1, "regressed", 3)
    assert (note or "version: 0.10.0 -> 0.13.0") in json.dumps(test)


def test_a_label_is_shown_only_if_it_gives_nothing_away(compare, capsys):
    def file(ms, tp, n):
        return vllm(ms, label=f"SECRET{tp}", SECRET="4", host="10.0.0.1", token="SECRET")

    _, tests = compare(file, {1: 20, 2: 14}, {1: 20, 2: 28})
    written = json.dumps(tests) + capsys.readouterr().out
    assert (len(tests), "SECRET" in written, "10.0.0.1" in written) == (2, False, False)
