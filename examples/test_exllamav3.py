"""ExLlamaV3 on a GPU. Put your own EXL3 checkpoint in place of the random model."""

import pytest


@pytest.mark.llmperf(model="random:llama-1b", backend="exllamav3", device="cuda", prompt_tokens=512, new_tokens=64)
def test_exllamav3(llmperf):
    llmperf.assert_on_gpu()
    llmperf.assert_tokens_per_second(min=20)
