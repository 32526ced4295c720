"""A real bump on the CPU that is too small for a test in CI: `python benchmarks/padded_batch.py`.

transformers 4.53.0 builds the mask of a padded batch slowly. Both releases are checked alone, and beside a busy loop
on every core. Run it where torch is installed and transformers is not, such as tox's `releases` environment.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

from live.neighbours import busy_loops

TEST = """\
import pytest

@pytest.mark.llmperf(model="random:llama-tiny", device="cpu", prompt_tokens=[512, 496, 480, 464], new_tokens=16)
def test_padded_batch(llmperf):
    llmperf.measure()
"""
GOOD, BAD = "4.52.4", "4.53.0"


def run_pytest(folder, version, flag):
    site = Path(folder, f".{version}")
    if not site.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", f"--target={site}"]
        subprocess.run([*pip, f"transformers=={version}"], check=True)
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-m", "pytest", "-q", "--tb=no", flag], cwd=folder, env=environment)


with tempfile.TemporaryDirectory() as folder:
    Path(folder, "test_batch.py").write_text(TEST)
    run_pytest(folder, GOOD, "--llmperf-update")
    for busy in (False, True):
        for version in (GOOD, BAD):
            print(f"\ntransformers {version}{', on a busy CPU' if busy else ''}", flush=True)
            with busy_loops() if busy else nullcontext():
                run_pytest(folder, version, "--llmperf")
