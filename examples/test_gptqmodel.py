"""GPTQModel on a GPU. Put your own GPTQ checkpoint in place of the random model."""

import pytest


@pytest.mark.llmperf(
    model="random:llama-1b",
    backend="gptqmodel",
    device="cuda",
    options={"backend": "gptq_triton"},  # GPTQModel's own keyword, which picks the kernel.
    prompt_tokens=512,
    new_tokens=32,
)
def test_gptqmodel(llmperf):
    llmperf.assert_on_gpu()
    llmperf.assert_tokens_per_second(min=5)
