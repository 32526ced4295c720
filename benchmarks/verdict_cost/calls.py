"""What five tests of calls that take 10 to 100 ms cost beside busy loops.

Each Python has a release of the plugin. In turn, each records the tests and checks an innocent commit.
"""

import os
import sys

from benchmarks.clock import median_s
from benchmarks.neighbours import busy_loops
from benchmarks.project import opened

# The imports that it does not use give it the start-up time of a real project.
APP = """
import json, re
import httpx, rich.markdown, scipy.stats

ROWS = [{"role": "user", "content": f"Question {each} about the weather?"} for each in range(500)]

def work(rounds):
    for _ in range(rounds):
        sorted(re.findall(r"\\w+", json.dumps(json.loads(json.dumps(ROWS)))))
"""
TESTS = """
import app, pytest

@pytest.mark.parametrize("ms", [10, 20, 40, 70, 100])
def test_call(llmperf, ms):
    llmperf.measure(lambda: app.work(round(ms / {round_ms:.3f})))
"""


def add_arguments(parser):
    parser.add_argument("pythons", nargs="*", type=os.path.abspath, default=[sys.executable])
    parser.add_argument("--loops", type=int, default=6, help="busy loops, which come and go")


def main(asked):
    exec(APP, app := {})
    tests = TESTS.format(round_ms=1e3 * median_s(lambda: app["work"](1), 200))
    for python in asked.pythons:
        with opened() as project, busy_loops(asked.loops):
            project.python = python
            run = project.record({"app.py": APP, "test_app.py": tests})
            print(f"{python}\n  a recording: {run.seconds:.0f} s, {run.verdicts}", flush=True)
            project.commit({"app.py": f"{APP}\nUNUSED = 1\n"})
            run = project.pytest("--llmperf")
            pairs = [entry.get("paired", {}).get("pairs", 0) for entry in run.entries]
            print(f"  an innocent commit: {run.seconds:.0f} s, {run.verdicts}, pairs {pairs}", flush=True)
