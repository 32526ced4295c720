"""llama-cpp-python on a GPU. For a model of your own, give a .gguf path, or a repository and file="*Q4_K_M.gguf"."""

import pytest


@pytest.mark.llmperf(model="random:llama-1b", backend="llama-cpp", device="cuda", prompt_tokens=512, new_tokens=128)
def test_llama_cpp(llmperf):
    llmperf.assert_on_gpu()
    llmperf.assert_tokens_per_second(min=50)
    llmperf.assert_peak_memory(max_gib=2)
