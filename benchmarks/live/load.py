"""Servers under load, on real clocks: `python benchmarks/live/load.py [CASE...] [--runs N] [--gguf FILE]`.

Each case is recorded, checked unchanged so many times, and then checked once with each of its faults.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

PACED = Path(__file__).parents[2] / "tests" / "support" / "paced_server.py"
TEST = """
import json, os

def test_load(llmperf, llmperf_models):
    server = llmperf_models.serve([*json.loads(os.environ["COMMAND"]), "--port", "{{port}}"], model="m")
    llmperf.under_load(server, **{{"prompt_tokens": 16, "new_tokens": 16}} | dict({load}))
"""


def cases(gguf):
    faults = ["--late-among-others 1", "--stall 1", "--fail-every 20", "--keep 150000"]
    return {
        "users": ([sys.executable, str(PACED)], "users=6", faults),
        "rate": ([sys.executable, str(PACED)], "rate=30", faults[1:3]),
        "llama": (
            ["llama-server", "-m", str(gguf), "-t", "1", "-c", "2048", "--parallel", "4"],
            "users=4, prompt_tokens=4, new_tokens=8, requests=24",
            ["--parallel 1"],
        ),
    }


def measure(folder, command, load, faults, runs):
    def pytest(flag, fault=""):
        words = command[: command.index(fault.split()[0])] if fault and fault.split()[0] in command else command
        environment = os.environ | {"COMMAND": json.dumps([*words, *fault.split()])}
        start_s = time.monotonic()
        subprocess.run(
            [sys.executable, "-m", "pytest", flag, "--llmperf-json=run.json"],
            cwd=folder,
            env=environment,
            capture_output=True,
        )
        return json.loads((folder / "run.json").read_text())["tests"][0], time.monotonic() - start_s

    (folder / "test_load.py").write_text(TEST.format(load=load))
    (folder / "pytest.ini").touch()
    print(f"recorded in {pytest('--llmperf-update')[1]:.0f} s", flush=True)
    checks = [pytest("--llmperf") for _ in range(runs)]
    print("unchanged:", dict(Counter(f"{each['verdict']} ({each['reason']})" for each, _ in checks)))
    print("  seconds:", [round(seconds) for _, seconds in checks], flush=True)
    for fault in faults:
        entry, seconds = pytest("--llmperf", fault)
        print(f"{fault}, {seconds:.0f} s: {entry['verdict']}. {entry['message']}")
        print("".join(f"  {cause}\n" for cause in entry["causes"]), end="", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["users", "rate"])
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--gguf", type=Path, default=Path("smollm2.gguf"))
    arguments = parser.parse_args()
    for case in arguments.cases:
        print(f"\n{case}")
        with tempfile.TemporaryDirectory() as name:
            measure(Path(name), *cases(arguments.gguf.absolute())[case], arguments.runs)
