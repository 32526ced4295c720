"""Twenty prompts whose costs differ tenfold, on real clocks: `python benchmarks/live/prompts.py [--runs N]`.

The work is hashing on the CPU. It checks unchanged code, then code that is 30% slower on the five longest prompts.
Last it times reading files of 100,000 prompts.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from pytest_llmperf.measure import prompts

TEST = """
import hashlib

PROMPTS = ["x" * (100 + 900 * (7 * place % 20) // 19) for place in range(20)]

def work(prompt):
    slower = {slower} if len(prompt) > 800 else 1
    return hashlib.pbkdf2_hmac("sha256", b"", b"", round(150 * len(prompt) * slower))

def test_prompts(llmperf):
    llmperf.measure(work, prompts=PROMPTS)
"""


def verdicts(folder, runs):
    def run(*command):
        subprocess.run(command, cwd=folder, capture_output=True)

    def pytest(flag, slower):
        command = [sys.executable, "-m", "pytest", flag, "--llmperf-json=run.json"]
        (folder / "test_prompts.py").write_text(TEST.format(slower=slower))
        run(*command)
        (entry,) = json.loads((folder / "run.json").read_text())["tests"]
        return entry["verdict"], *(place + 1 for part in entry["slower_prompts"].values() for place in part["places"])

    (folder / "pytest.ini").touch()
    pytest("--llmperf-update", 1)
    run("git", "init")
    run("git", "add", "--all")
    run("git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "commit", "-m", "Any")
    print("the five longest:", [place + 1 for place in range(20) if 7 * place % 20 >= 15])
    for slower in (1, 1.3):
        print(f"{slower} times the work:", dict(Counter(pytest("--llmperf", slower) for _ in range(runs))), flush=True)


def reading(folder):
    texts = [f"Question {number}, with some words after it. " * 5 for number in range(100_000)]
    turns = [{"id": "a", "conversations": [{"from": who, "value": text} for who in ("human", "gpt")]} for text in texts]
    (folder / "a.txt").write_text("\n".join(texts))
    (folder / "a.jsonl").write_text(
        "\n".join(json.dumps({"messages": [{"role": "user", "content": each}]}) for each in texts)
    )
    (folder / "a.json").write_text(json.dumps(turns))
    with (folder / "a.csv").open("w") as file:
        csv.writer(file).writerows([("id", "prompt"), *enumerate(texts)])
    for path in sorted(folder.glob("a.*")):
        start_s = time.perf_counter()
        prompts.read(path, folder)
        print(f"{path.suffix}, {path.stat().st_size / 1e6:.0f} MB: {time.perf_counter() - start_s:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    with tempfile.TemporaryDirectory() as name:
        verdicts(Path(name), parser.parse_args().runs)
        reading(Path(name))
