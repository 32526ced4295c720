"""Each engine through the plugin, as a user runs it."""

import json
import os
from pathlib import Path

import pytest
from engine_cases import ONE_THREAD, TINY, params

from support import manual
from support.records import verdict_when_slowed


def write_test(pytester, body, **marker):
    # llama.cpp can make six tokens of this model within 1 ms, and output that quick has no decode speed.
    marker = {"model": TINY, "prompt_tokens": 16, "new_tokens": 32, "trials": 3, "warmup": 1, **marker}
    pytester.makepyfile(
        test_model=f"import pytest\n\n@pytest.mark.llmperf(**{marker!r})\ndef test_it(llmperf):\n    {body}\n"
    )


def run(pytester, *flags):
    result = pytester.runpytest_subprocess(*flags, "-rs", "--llmperf-json=run.json")
    report = pytester.path / "run.json"
    return result, json.loads(report.read_text())["tests"] if report.exists() else []


def assert_compared(result, test):
    """A host that has become a tenth faster leaves doubt at any tolerance, and these times are real."""
    assert result.ret == 0
    assert test["verdict"] in ("pass", "improved") or test["reason"] in ("machine_faster", "too_noisy")


@pytest.fixture(autouse=True)
def _share_the_random_models(monkeypatch):
    # pytester moves the home folder, and each run would write them again.
    monkeypatch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"))


@pytest.mark.parametrize("case", params(), indirect=True)
@pytest.mark.slow
def test_record_then_check(case, pytester):
    if (case.backend, case.device) == ("autoawq", "cpu"):
        pytester.makeconftest(Path(__file__).with_name("awq_on_cpu.py").read_text())
    check = "llmperf.assert_on_gpu()" if case.device == "cuda" else "llmperf.assert_peak_memory(max_gib=1)"
    # No speed is under test here, so no slowdown is too large.
    tolerance = dict.fromkeys(("ttft_s", "tokens_per_second", "token_gap_s"), "100000%")
    write_test(pytester, check, backend=case.backend, device=case.device, options=case.options, tolerance=tolerance)

    recorded, _ = run(pytester, "--llmperf-update", "--llmperf-processes=2")
    recorded.assert_outcomes(passed=1)
    baselines = "".join(path.read_text() for path in pytester.path.glob("baselines/**/*.json"))
    assert f'"{case.backend}"' in baselines
    assert str(Path(os.environ["XDG_CACHE_HOME"])) not in baselines

    checked, (test,) = run(pytester, "--llmperf", "--llmperf-strict")
    assert_compared(checked, test)
    assert test["metrics"]["tokens_per_second"]["baseline"] > 0
    assert verdict_when_slowed(test) == "regressed"
    assert test["metrics"]["peak_memory_bytes"]["verdict"] == "pass"


@pytest.mark.parametrize("case", params("transformers", "llama-cpp", "exllamav2", "exllamav3"), indirect=True)
@pytest.mark.slow
def test_sweep_is_recorded_drawn_and_checked(case, pytester):
    body = "assert list(llmperf.sweep(depths=[0, 16, 300, 600], new_tokens=32)) == [0, 16, 300, 600]"
    write_test(pytester, body, backend=case.backend, device=case.device, options=case.options, tolerance="100000%")

    recorded, (test,) = run(pytester, "--llmperf-update", "--llmperf-processes=1")
    recorded.assert_outcomes(passed=1)
    recorded.stdout.fnmatch_lines(["speed over depth: *", "  fit  * a token, * for each 1,000 tokens of depth"])
    assert test["notes"] == []
    assert test["measurement"]["work"]["decode"]["python_calls"] > 0

    checked, (test,) = run(pytester, "--llmperf", "--llmperf-strict")
    assert_compared(checked, test)
    assert all(speed and baseline for _, speed, baseline in test["curve"]["points"])


@pytest.mark.parametrize("case", params("llama-cpp"), indirect=True)
@pytest.mark.engine("transformers")
def test_two_engines_are_compared_in_speed_and_answers(case, pytester):
    """The two formats of a random model hold different weights."""
    pytester.makepyfile(f"""
        def test_engines(llmperf, llmperf_models):
            sides = {{
                name: llmperf_models.load({TINY!r}, backend=name, device={case.device!r}, options=options)
                for name, options in [("transformers", {{}}), ("llama-cpp", {case.options!r})]
            }}
            llmperf.compare(sides, prompt_tokens=64, new_tokens=32, trials=3, warmup=1)
    """)
    result, _ = run(pytester, "--llmperf", "--llmperf-processes=1")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["side by side: *", "  llama-cpp", "    decode *tokens/s (*)", "*answer drift 0.*"])


@pytest.mark.engine("llama-cpp")
def test_gpu_layers_without_a_gpu_are_invalid(pytester, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    write_test(pytester, "llmperf.measure()", backend="llama-cpp", options={"n_gpu_layers": -1})
    result, (test,) = run(pytester, "--llmperf")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*GGML_CUDA=on*"])
    assert (test["verdict"], test["reason"]) == ("invalid", "cpu_fallback")


@pytest.mark.engine("llama-cpp")
def test_cuda_without_a_gpu_is_a_skip(pytester, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    write_test(pytester, "llmperf.measure()", backend="llama-cpp", device="cuda")
    result, _ = run(pytester, "--llmperf")
    result.assert_outcomes(skipped=1)
    result.stdout.fnmatch_lines(["*needs a GPU*"])


@pytest.mark.engine("llama-cpp")
@pytest.mark.parametrize(
    ("layers", "share"), [(0, "100.0% on cpu"), pytest.param(3, "% on cuda:0*% on cpu", marks=pytest.mark.gpu)]
)
def test_weights_on_the_cpu_fail_with_their_share(pytester, layers, share):
    write_test(pytester, "llmperf.assert_on_gpu()", backend="llama-cpp", options={"n_gpu_layers": layers, **ONE_THREAD})
    result, _ = run(pytester, "--llmperf")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([f"*{share}*"])


def test_broken_engine_fails_with_its_own_error(pytester):
    pytester.makepyfile(llama_cpp="raise OSError('libcudart.so.12: cannot open shared object file')")
    write_test(pytester, "llmperf.measure()", backend="llama-cpp")
    result, _ = run(pytester, "--llmperf")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*OSError: libcudart.so.12*"])


def test_missing_engine_is_a_skip_with_its_install_command(pytester):
    pytester.makeconftest("import sys\nsys.modules['exllamav2'] = None")
    write_test(pytester, "llmperf.measure()", backend="exllamav2")
    result, _ = run(pytester, "--llmperf")
    result.assert_outcomes(skipped=1)
    result.stdout.fnmatch_lines(["*pip install exllamav2*"])


@pytest.mark.engine("llama-cpp")
def test_the_example_in_the_manual(project):
    project.configure("llmperf_budget = 0", injected=False)
    project.write(manual.examples("engines.md")[0])
    project.check().assert_outcomes(passed=1)
