"""The example service with twice the documents to rerank: `python benchmarks/live/service.py [--loops N] [--runs N]`.

It records the whole on the idle machine, commits the change, and prints what a plain `pytest --llmperf` says.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

from neighbours import busy_loops

EXAMPLE = Path(__file__).parents[2] / "examples" / "service"


def main(folder, loops, runs):
    def run(*command):
        return subprocess.run(command, cwd=folder, capture_output=True, text=True)

    def commit():
        run("git", "add", "--all")
        run("git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "commit", "-m", "Any")

    shutil.copytree(EXAMPLE, folder, dirs_exist_ok=True)
    (folder / "pytest.ini").touch()
    pytest = sys.executable, "-m", "pytest", "-k", "whole"
    run("git", "init")
    run(*pytest, "--llmperf-update").check_returncode()
    commit()
    source = folder / "service.py"
    source.write_text(source.read_text().replace("RERANKED = 12", "RERANKED = 24"))
    commit()
    for count in [0] * runs + [loops] * runs * bool(loops):
        with busy_loops(count, come_and_go=True) if count else nullcontext():
            start_s = time.monotonic()
            run(*pytest, "--llmperf", "--llmperf-json=run.json")
        (entry,) = json.loads((folder / "run.json").read_text())["tests"]
        print(f"{count} loops, {time.monotonic() - start_s:.0f} s: {entry['verdict']}. {entry['message']}")
        print("".join(f"  {cause}\n" for cause in entry["causes"]), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loops", type=int, default=3)
    parser.add_argument("--runs", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), arguments.loops, arguments.runs)
