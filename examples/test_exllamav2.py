"""ExLlamaV2 on a GPU. Put your own EXL2 or GPTQ checkpoint in place of the random model."""

import pytest


@pytest.mark.llmperf(model="random:llama-1b", backend="exllamav2", device="cuda", prompt_tokens=512, new_tokens=64)
def test_exllamav2(llmperf):
    llmperf.assert_on_gpu()
    llmperf.assert_tokens_per_second(min=20)
