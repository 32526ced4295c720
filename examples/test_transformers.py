"""A model of 1.1B parameters in bfloat16, with limits. The weights are random, so nothing is downloaded."""

import pytest


@pytest.mark.llmperf(model="random:llama-1b", device="cuda", prompt_tokens=512, new_tokens=32)
def test_bf16(llmperf):
    llmperf.assert_on_gpu()
    llmperf.assert_tokens_per_second(min=10)
    llmperf.assert_ttft(max_s=0.5)
    llmperf.assert_peak_memory(max_gib=3)
