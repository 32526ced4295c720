import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.engine("transformers")]


def test_a_baseline_holds_the_gpus_work_and_the_speed_limit(project):
    project.configure(injected=False)
    project.write("""
        @pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
        def test_tiny(llmperf, llmperf_models, dtype):
            model = llmperf_models.load("random:llama-tiny", device="cuda", options={"dtype": dtype})
            llmperf.measure(model, prompt_tokens=64, new_tokens=8, trials=3)
    """)
    result = project.update(processes=1)
    result.assert_outcomes(passed=2)
    assert result.stdout.str().count("llmperf: loaded") == 2
    for entry in project.entries:
        work = entry["measurement"]["work"]
        assert work["decode"]["kernels"] > 50
        assert work["decode"]["syncs"] >= 1 <= work["decode"]["copies"]
        assert work["allocations"]
        assert "fused" in work["attention"]
        assert work["bandwidth_bytes_per_s"] > 5e10
        assert entry["speed_limit"]["bound"] == "host"
