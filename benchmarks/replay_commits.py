"""What `--llmperf-changed` saves over a project's history.

    python benchmarks/replay_commits.py CLONE TEST_FILE [--commits 30]

It records the tests of TEST_FILE at an old commit of a copy of CLONE. Then it checks each later commit twice, with and
without the flag, and each of the two keeps its own passes. The project's dependencies must be installed.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path


def git(*words):
    identity = ["-c", "user.name=replay", "-c", "user.email=replay@example.invalid"]
    return subprocess.run(["git", *identity, *words], check=True, capture_output=True, text=True).stdout


def timed(*flags):
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "pytest", "-q", "perf", *flags], capture_output=True)
    return time.perf_counter() - start


def check(flag, scratch):
    kept, run = scratch / flag, scratch / "run.json"
    run.unlink(missing_ok=True)
    kept.rename(".llmperf")
    seconds = timed(flag, f"--llmperf-json={run}")
    Path(".llmperf").rename(kept)
    return seconds, Counter(test["verdict"] for test in json.loads(run.read_bytes())["tests"])


def replay(commits, tests, scratch):
    git("checkout", "--quiet", commits[0])
    Path("perf").mkdir()
    shutil.copy(tests, "perf/test_speed.py")
    git("add", "perf")
    git("commit", "--quiet", "--message=Add speed tests")
    print(f"Recording took {timed('--llmperf-update'):.0f} s", flush=True)
    git("add", "baselines")
    git("commit", "--quiet", "--message=Record baselines")
    seconds, verdicts = Counter(), {"--llmperf-changed": Counter(), "--llmperf": Counter()}
    for flag in verdicts:
        shutil.copytree(".llmperf", scratch / flag)
    shutil.rmtree(".llmperf")
    for commit in commits[1:]:
        git("merge", "--quiet", "--no-edit", commit)
        cells = [commit[:8], f"collecting {timed('--collect-only'):.2f} s"]
        for flag, all_verdicts in verdicts.items():
            took, found = check(flag, scratch)
            seconds[flag] += took
            all_verdicts += found
            cells.append(f"{flag} {took:.2f} s {dict(found)}")
        print(*cells, sep=" | ", flush=True)
    for flag, found in verdicts.items():
        print(f"{flag}: {seconds[flag]:.0f} s, {dict(found)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=os.path.abspath)
    parser.add_argument("tests", type=os.path.abspath)
    parser.add_argument("--commits", type=int, default=30)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        git("clone", "--quiet", given.clone, f"{folder}/project")
        os.chdir(f"{folder}/project")
        os.environ["PYTHONPATH"] = str(Path("src" if Path("src").is_dir() else ".").resolve())
        history = git("rev-list", "--first-parent", "--reverse", f"-{given.commits + 1}", "HEAD").split()
        replay(history, given.tests, Path(folder))
