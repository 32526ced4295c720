"""Our own time and memory, from 100 to 1,000 measurements and from 1,000 to 10,000 new tokens.

    python benchmarks/scaling.py

The work is on the tests' injected clock, so it takes no time and all that is left is ours. The exit status is 1 if ten
times the input costs over ten times the time or memory, or if we add 100 MB to the parent. What pytest itself takes
is known from a run in which the tests are skipped.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Measurements, and the tokens of each.
PAIRS = [((100, 64), (1000, 64)), ((1, 1000), (1, 10_000))]
SUITE = """
import random, pytest


def tokens():
    from support.injected import sleep
    for token in range({tokens}):
        sleep(0.02 * random.uniform(0.99, 1.01))
        yield token

@pytest.mark.parametrize("number", range({count}))
def test_chat(llmperf, number):
    llmperf.measure(tokens, trials=10, warmup=1)
"""
# The injected clock would bring the measuring code into the parent, so it is loaded only in the children.
CONFTEST = """
import atexit, resource
from pathlib import Path

def note_peaks():
    peaks = (resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    Path("peaks").write_text(" ".join(map(str, peaks)))

def pytest_configure(config):
    if config.pluginmanager.has_plugin("llmperf-worker"):
        config.pluginmanager.import_plugin("support.injected")
    else:
        atexit.register(note_peaks)
"""


def cost(folder, flag):
    """Seconds, and the peaks of the parent and of its largest worker in MB."""
    paths = [str(Path(__file__).resolve().parents[1] / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": os.pathsep.join(paths)}
    start = time.perf_counter()
    command = [sys.executable, "-m", "pytest", "-pllmperf", flag, "--llmperf-strict"]
    subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, *(int(peak) * unit / 1e6 for peak in Path(folder, "peaks").read_text().split())


def costs(count, tokens):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "conftest.py").write_text(CONFTEST)
        Path(folder, "test_many.py").write_text(SUITE.format(count=count, tokens=tokens))
        _, alone_mb, _ = cost(folder, "-q")
        for flag in ("--llmperf-update", "--llmperf"):
            elapsed_s, parent_mb, worker_mb = cost(folder, flag)
            print(
                f"{count:5,} x {tokens:6,} tokens, {flag:17}{elapsed_s:6.1f} s; the parent {parent_mb:4.0f} MB, "
                f"of which we add {parent_mb - alone_mb:3.0f}; a worker {worker_mb:4.0f} MB",
                flush=True,
            )
            yield elapsed_s, parent_mb - alone_mb, worker_mb


missed = False
for small, large in PAIRS:
    for before, after in zip(list(costs(*small)), list(costs(*large)), strict=True):
        missed |= after[1] >= 100 or any(new > 10 * old for old, new in zip(before, after, strict=True))
sys.exit(missed)
