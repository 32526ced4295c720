"""A 4-bit AWQ model on AutoAWQ. For a real one, name its hub id in place of the random model."""

import pytest


@pytest.fixture(scope="session")
def awq(llmperf_models):
    return llmperf_models.load("random:llama-1b", backend="autoawq", device="cuda", options={"fuse_layers": False})


def test_awq(llmperf, awq):
    result = llmperf.measure(awq, prompt_tokens=512, new_tokens=32)
    result.assert_on_gpu()
    result.assert_tokens_per_second(min=5)
    result.assert_token_gap(max_s=0.25)
    result.assert_peak_memory(max_gib=1.5)
