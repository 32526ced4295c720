"""AutoGPTQ on a GPU. Put your own GPTQ checkpoint in place of the random model."""

import pytest


@pytest.mark.llmperf(model="random:llama-1b", backend="auto-gptq", device="cuda", prompt_tokens=512, new_tokens=16)
def test_auto_gptq(llmperf):
    llmperf.assert_on_gpu()
    llmperf.assert_tokens_per_second(min=3)
