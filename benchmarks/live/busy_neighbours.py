"""Live verdicts on work in a child process and in short-lived threads, beside busy loops that come and go.

    python benchmarks/live/busy_neighbours.py [--runs 20]

It records a baseline on the idle machine, and then checks so many innocent commits, and so many that are 25% slower.
No innocent one should be `regressed` or `improved`, and nine in ten slower ones should be red.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

from confirmation import Project, round_s
from neighbours import busy_loops
from repeat import run_pytest

FACTORS = {"innocent": 1.0, "slower": 1.25}
IMPORT_S, THREADS_S, STEPS = 0.1, 0.05, 5
TESTS = """\
import subprocess, sys
import steps

def test_import(llmperf):
    llmperf.measure(lambda: subprocess.check_call([sys.executable, "-c", "import heavy"]))

def test_threads(llmperf):
    llmperf.measure(steps.run)
"""
# Native work that adds no call, so that only the times can tell.
HEAVY = """\
# Commit {number}.
from hashlib import pbkdf2_hmac

TABLE = pbkdf2_hmac("sha256", b"", b"", {rounds})
"""
IN_THREADS = """\
# Commit {number}.
from hashlib import pbkdf2_hmac
from threading import Thread

def run():
    for _ in range({steps}):
        thread = Thread(target=pbkdf2_hmac, args=("sha256", b"", b"", {rounds}))
        thread.start()
        thread.join()
"""


def start_s():
    """What the child takes before it does any work."""

    def once():
        began_s = time.perf_counter()
        subprocess.check_call([sys.executable, "-c", "import hashlib"])
        return time.perf_counter() - began_s

    return median(once() for _ in range(15))


def main(folder, runs):
    project, each_s, before_s = Project(folder), round_s(), start_s()
    project.path.mkdir()
    os.chdir(project.path)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    Path("pytest.ini").write_text("[pytest]\naddopts = -p llmperf\n")
    Path(".gitignore").write_text("__pycache__\n")
    Path("test_work.py").write_text(TESTS)
    project.git("init")

    def commit(number, factor):
        rounds = round((factor * max(IMPORT_S, 2 * before_s) - before_s) / each_s)
        Path("heavy.py").write_text(HEAVY.format(number=number, rounds=rounds))
        rounds = round(factor * THREADS_S / STEPS / each_s)
        Path("steps.py").write_text(IN_THREADS.format(number=number, steps=STEPS, rounds=rounds))
        project.git("add", "--all")
        project.git("commit", "-m", f"Commit {number}")

    commit(0, 1.0)
    began_s = time.monotonic()
    run_pytest(folder, "--llmperf-update")
    print(f"Recorded in {time.monotonic() - began_s:.0f} s.\n")
    counts, seconds = defaultdict(Counter), defaultdict(list)
    for number, change in enumerate([*FACTORS] * runs, 1):
        commit(number, FACTORS[change])
        with busy_loops(len(os.sched_getaffinity(0)) + 1, come_and_go=True):
            began_s = time.monotonic()
            entries = run_pytest(folder, "--llmperf")
            seconds[change].append(time.monotonic() - began_s)
        for entry in entries:
            counts[entry["id"], change][entry["verdict"]] += 1
            print(number, change, entry["id"], entry["reason"], entry.get("paired"), entry["message"], file=sys.stderr)
    verdicts = ("regressed", "improved", "inconclusive", "pass")
    print(f"| Test | Change | Runs | {' | '.join(verdicts)} | Seconds for both tests |\n" + "|---" * 8 + "|")
    for (test, change), count in sorted(counts.items()):
        cells = [test, change, count.total(), *(count[each] for each in verdicts), round(median(seconds[change]))]
        print("| " + " | ".join(map(str, cells)) + " |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch).resolve(), parser.parse_args().runs)
