"""Records some tests once, checks them again and again, and counts each one's verdicts.

    python benchmarks/live/repeat.py FOLDER RUNS PYTEST_ARGS...

FOLDER keeps the baselines and the results, so a later call adds to them.
"""

import json
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path


def run_pytest(folder, *arguments):
    (folder / "run.json").unlink(missing_ok=True)
    paths = [f"--llmperf-baselines={folder}/baselines", f"--llmperf-json={folder}/run.json"]
    done = subprocess.run([sys.executable, "-m", "pytest", *paths, *arguments], capture_output=True, text=True)
    if not (folder / "run.json").exists():
        sys.exit(done.stdout + done.stderr)
    return json.loads((folder / "run.json").read_text())["tests"]


def main(folder, runs, *arguments):
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "baselines").exists():
        run_pytest(folder, "--llmperf-update", *arguments)
    with (folder / "results.jsonl").open("a+") as results:
        for _ in range(int(runs)):
            for entry in run_pytest(folder, "--llmperf", *arguments):
                print(json.dumps(entry), file=results, flush=True)
        results.seek(0)
        counts = defaultdict(Counter)
        for entry in map(json.loads, results):
            counts[entry["id"]][f"{entry['verdict']} ({entry['reason']})"] += 1
    for test, count in counts.items():
        print(test, ", ".join(f"{number} {verdict}" for verdict, number in count.most_common()))


if __name__ == "__main__":
    main(*sys.argv[1:])
