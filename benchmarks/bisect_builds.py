"""`llmperf bisect --among` over builds of llama.cpp: `python benchmarks/bisect_builds.py GGUF PREFIX...`.

Each PREFIX has a `bin/llama-server`, as from `micromamba create -p PREFIX -c conda-forge 'llama.cpp=8646=cpu*'`.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

TEST = """
import os

def test_server(llmperf, llmperf_models):
    command = [os.environ["BUILD"] + "/bin/llama-server", "-m", {gguf!r}, "-t", "1", "-c", "1024", "--port", "{{port}}"]
    llmperf.measure(llmperf_models.serve(command, model="m"), prompt_tokens=32, new_tokens=8)
"""

if __name__ == "__main__":
    gguf, *builds = (str(Path(each).absolute()) for each in sys.argv[1:])
    with tempfile.TemporaryDirectory() as name:
        Path(name, "test_server.py").write_text(TEST.format(gguf=gguf))
        Path(name, "pytest.ini").touch()
        start_s, among = time.monotonic(), [f"--among=cmd:env BUILD={each}" for each in builds]
        subprocess.run([sys.executable, "-m", "pytest_llmperf", "bisect", *among], cwd=name, check=True)
        print(f"{time.monotonic() - start_s:.0f} s")
