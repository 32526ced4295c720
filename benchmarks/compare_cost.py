"""Time and memory of `llmperf compare` on 50,000 lines, split in several ways: `python benchmarks/compare_cost.py`."""

import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LINES_A_SIDE, TOKENS = 25_000, 64
SHAPES = [(5, 10), (1, 10), (1, 5), (100, 250)]


def write(path, processes, trials):
    draw = random.Random(path.name).gauss
    with path.open("w") as file:
        for line in range(LINES_A_SIDE):
            times = [round(t, 6) for t in itertools.accumulate(draw(0.018, 0.0005) for _ in range(TOKENS))]
            test, process = divmod(line // trials, processes)
            row = {"test": f"t{test}", "process": process, "token_times_s": times, "host_probe_s": draw(0.005, 1e-4)}
            print(json.dumps(row), file=file)


with tempfile.TemporaryDirectory() as folder:
    old, new = Path(folder, "old.jsonl"), Path(folder, "new.jsonl")
    for processes, trials in SHAPES:
        write(old, processes, trials)
        write(new, processes, trials)
        start = time.perf_counter()
        command = [sys.executable, "-m", "pytest_llmperf", "compare", old, new, f"--json={folder}/out.json"]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        assert os.waitstatus_to_exitcode(status) in (0, 1)
        shape = f"{LINES_A_SIDE // (processes * trials):,} tests of {processes} x {trials} trials"
        print(f"{shape}: {time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 1000:.0f} MB")
