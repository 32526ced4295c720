"""The example that starts llama-server and Ollama."""

import os
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import smollm2

from pytest_llmperf.machine.server_process import free_port
from support.project import QUICK
from support.servers import LLAMA_SERVER

EXAMPLE = Path(__file__).parents[2] / "examples" / "test_served.py"
OLLAMA = {"install": "micromamba create -p DIR -c conda-forge ollama"}


def import_into_ollama(gguf, folder):
    (folder / "Modelfile").write_text(f"FROM {gguf}\nPARAMETER num_thread 1\n")
    environment = os.environ | {"OLLAMA_HOST": f"127.0.0.1:{free_port()}", "OLLAMA_NO_CLOUD": "1"}
    with subprocess.Popen(["ollama", "serve"], env=environment) as server:
        try:
            while subprocess.run(["ollama", "list"], env=environment).returncode:
                assert server.poll() is None
                time.sleep(0.2)
            subprocess.run(["ollama", "create", "smollm2"], env=environment, cwd=folder, check=True)
        finally:
            server.terminate()


@pytest.mark.parametrize(
    "server",
    [
        pytest.param("llama_server", marks=pytest.mark.program("llama-server", **LLAMA_SERVER)),
        pytest.param("ollama", marks=pytest.mark.program("ollama", **OLLAMA)),
    ],
)
def test_it_is_recorded_and_checked_with_one_user_and_with_four(project, monkeypatch, server):
    gguf = next(smollm2.quantized("gguf").glob("*.gguf"))
    monkeypatch.setenv("GGUF", str(gguf))
    monkeypatch.setenv("LLAMA_ARG_THREADS", "1")  # Threads that spin for each other crawl beside another test.
    monkeypatch.setenv("OLLAMA_MODELS", str(project.path / "models"))
    if server == "ollama":
        import_into_ollama(gguf, project.path)
    project.configure(injected=False)
    project.write(EXAMPLE.read_text().replace("new_tokens=8", "new_tokens=8, requests=12"))
    project.update("-k", server, *QUICK).assert_outcomes(passed=1)
    assert project.check("-k", server, *QUICK, "--llmperf-confirm=never").ret == 0

    assert [entry["measurement"]["declared"]["users"] for entry in project.entries] == [1, 4]
    for entry in project.entries:
        figures = {name: each["value"] for name, each in entry["metrics"].items()}
        assert entry["metrics"]["ttft_s"]["change"] is not None
        assert figures["error_rate"] == 0
        assert figures["output_tokens_per_second"] == pytest.approx(8 * figures["requests_per_second"])
        assert figures["peak_memory_bytes"] > gguf.stat().st_size
        assert figures["load_s"] > 0
        assert entry["measurement"]["setup"]["server"] == "started"
    others = (each for each in psutil.process_iter(["cwd"]) if each.pid != os.getpid())
    assert [each for each in others if each.info["cwd"] == str(project.path)] == []
