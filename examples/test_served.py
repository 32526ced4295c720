"""Servers that the test starts, each with one user and with four.

python examples/smollm2_gguf.py smollm2.gguf Q8_0
echo "FROM ./smollm2.gguf" > Modelfile && ollama create smollm2
GGUF=smollm2.gguf pytest examples/test_served.py --llmperf
"""

import os
from pathlib import Path

import pytest

# Ollama cannot be made to go on past the end of an answer, so this asks for a long one.
CHAT = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]


@pytest.fixture(scope="session")
def gguf():
    if "GGUF" not in os.environ:
        pytest.skip("needs the model's file in GGUF")
    return Path(os.environ["GGUF"]).absolute()


@pytest.fixture(scope="session")
def llama_server(llmperf_models, gguf):
    command = ["llama-server", "--model", gguf, "--ctx-size", 2048, "--parallel", 4, "--port", "{port}"]
    # Each prompt is new, so its cache of past prompts would only fill up, to 8 GiB.
    return llmperf_models.serve([*command, "--cache-ram", 0], model="smollm2")


@pytest.fixture(scope="session")
def ollama(llmperf_models):
    variables = ["OLLAMA_NUM_PARALLEL=4", "OLLAMA_CONTEXT_LENGTH=512", "OLLAMA_NO_CLOUD=1"]
    return llmperf_models.serve(["env", *variables, "OLLAMA_HOST=127.0.0.1:{port}", "ollama", "serve"], model="smollm2")


@pytest.mark.parametrize("server", ["llama_server", "ollama"])
def test_chat(llmperf, request, server):
    curve = llmperf.under_load(request.getfixturevalue(server), users=[1, 4], messages=CHAT, new_tokens=8)
    curve[4].assert_error_rate(max=0)
