"""Our own time and memory for each kind of work, at one size and at ten times that.

    python benchmarks/scaling.py [WORK ...]

The work is on the tests' injected clock, so it takes no time and all that is left is ours. Images go to a real server
that answers at once. The exit status is 1 if ten
times the input costs over ten times the time or memory, or if we add 100 MB to the parent. What pytest itself takes
is known from a run in which the tests are skipped.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1] / "tests"
# The usual size, and the body of the test.
WORK = {
    "measurements": (100, "llmperf.measure(lambda: tokens(64), trials=10, warmup=1)"),
    "tokens": (1000, "llmperf.measure(lambda: tokens(SIZE), trials=10, warmup=1)"),
    "messages": (6, "llmperf.measure(lambda _: tokens(64), conversation=['word ' * 50] * SIZE, trials=3, warmup=1)"),
    "images": (1, "llmperf.measure(serve(llmperf_models), images=[(1024, 768)] * SIZE, trials=10, warmup=1)"),
}
SUITE = f"""
import random, sys, pytest

SIZE = {{size}}

def tokens(count):
    from support.injected import sleep
    for token in range(count):
        sleep(0.02 * random.uniform(0.99, 1.01))
        yield token

def serve(models):
    command = [sys.executable, {str(TESTS / "support/paced_server.py")!r}, "--port", "{{{{port}}}}", "--gap=0.001"]
    return models.serve(command, model="m")

@pytest.mark.parametrize("number", range({{count}}))
def test_chat(llmperf, llmperf_models, number):
    {{body}}
"""
# The injected clock would bring the measuring code into the parent, so it is loaded only in the children.
CONFTEST = """
def pytest_configure(config):
    if config.pluginmanager.has_plugin("llmperf-worker"):
        config.pluginmanager.import_plugin("support.injected")
"""
RUN = """
import atexit, pathlib, resource, runpy, sys

@atexit.register
def note_peaks():
    peaks = (resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    pathlib.Path("peaks").write_text(" ".join(map(str, peaks)))

runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""
COMMANDS = {
    "update": "pytest -pllmperf --llmperf-update --llmperf-json=old.json",
    "check": "pytest -pllmperf --llmperf --llmperf-strict --llmperf-json=new.json",
    "compare": "pytest_llmperf compare old.json new.json",
    "page": "pytest_llmperf report new.json --html=page.html",
}


def cost(folder, *arguments):
    """Seconds, and the peaks of the process and of its largest child in MB."""
    paths = [str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": os.pathsep.join(paths)}
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", RUN, *arguments], cwd=folder, env=environment, check=True, capture_output=True
    )
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, *(int(peak) * unit / 1e6 for peak in Path(folder, "peaks").read_text().split())


def costs(work, size):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "conftest.py").write_text("" if work == "images" else CONFTEST)
        count = size if work == "measurements" else 1
        Path(folder, "test_many.py").write_text(SUITE.format(count=count, size=size, body=WORK[work][1]))
        _, alone_mb, _ = cost(folder, "pytest", "-pllmperf")
        for name, command in COMMANDS.items():
            elapsed_s, parent_mb, worker_mb = cost(folder, *command.split())
            print(
                f"{size:6,} {work:13}{name:8}{elapsed_s:6.1f} s; the parent {parent_mb:4.0f} MB, "
                f"of which we add {parent_mb - alone_mb:3.0f}; a worker {worker_mb:4.0f} MB",
                flush=True,
            )
            yield elapsed_s, parent_mb, worker_mb, parent_mb - alone_mb


missed = False
for work in sys.argv[1:] or WORK:
    for before, after in zip(list(costs(work, WORK[work][0])), list(costs(work, 10 * WORK[work][0])), strict=True):
        missed |= any(new > 10 * old for old, new in zip(before[:-1], after[:-1], strict=True))
        missed |= after[-1] >= 100 and after[2] > 0  # Only pytest has workers.
sys.exit(missed)
