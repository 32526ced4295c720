"""What five tests of quick calls cost beside busy loops: `python benchmarks/quick_calls.py PYTHON [PYTHON...]`.

Each Python has a release of the plugin. In turn, each records the tests and checks an innocent commit.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

from live.neighbours import busy_loops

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


def round_ms():
    scope = {}
    exec(APP, scope)

    def once():
        start_s = time.perf_counter()
        scope["work"](1)
        return 1e3 * (time.perf_counter() - start_s)

    return median(once() for _ in range(200))


def cost(python, folder, tests):
    def commit():
        subprocess.run(["git", "add", "--all"], cwd=folder, check=True)
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        subprocess.run(["git", *identity, "commit", "--quiet", "-m", "Any"], cwd=folder, check=True)

    def pytest(flag):
        start_s = time.perf_counter()
        subprocess.run([python, "-m", "pytest", flag, "--llmperf-json=run.json"], cwd=folder, capture_output=True)
        entries = json.loads((folder / "run.json").read_text())["tests"]
        verdicts, pairs = (
            Counter(each["verdict"] for each in entries),
            [e.get("paired", {}).get("pairs") for e in entries],
        )
        return f"{time.perf_counter() - start_s:.0f} s, {dict(verdicts)}" + (f", pairs {pairs}" if any(pairs) else "")

    files = {"app.py": APP, "test_app.py": tests, "pytest.ini": "", ".gitignore": "run.json\n__pycache__\n"}
    for name, text in files.items():
        (folder / name).write_text(text)
    subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)
    print(f"{python}\n  a recording: {pytest('--llmperf-update')}", flush=True)
    commit()
    (folder / "app.py").write_text(f"{APP}\nUNUSED = 1\n")
    commit()
    print(f"  an innocent commit: {pytest('--llmperf')}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+")
    parser.add_argument("--loops", type=int, default=6, help="busy loops, which come and go")
    arguments, source = parser.parse_args(), TESTS.format(round_ms=round_ms())
    for each in arguments.pythons:
        with tempfile.TemporaryDirectory() as name, busy_loops(arguments.loops, come_and_go=True):
            cost(each, Path(name), source)
