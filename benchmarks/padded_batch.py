"""A real bump on the CPU that is too small for a test in CI: `python benchmarks/padded_batch.py`.

transformers 4.53.0 builds the mask of a padded batch slowly. Run it where torch is installed and transformers is not,
such as tox's `releases` environment.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

TEST = """\
import pytest

@pytest.mark.llmperf(model="random:llama-tiny", device="cpu", prompt_tokens=[512, 496, 480, 464], new_tokens=32)
def test_padded_batch(llmperf):
    llmperf.measure()
"""

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "test_batch.py").write_text(TEST)
    for version, flag in (("4.52.4", "--llmperf-update"), ("4.52.4", "--llmperf"), ("4.53.0", "--llmperf")):
        site = Path(folder, f".{version}")
        if not site.exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", f"--target={site}"]
            subprocess.run([*pip, f"transformers=={version}"], check=True)
        print(f"\ntransformers {version}: pytest {flag}", flush=True)
        environment = os.environ | {"PYTHONPATH": str(site)}
        subprocess.run([sys.executable, "-m", "pytest", "-q", flag], cwd=folder, env=environment)
