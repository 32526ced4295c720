"""What it costs to record a measurement's inputs: in a trial, and in a check.

    python benchmarks/inputs_cost.py

For a trial, processes with and without the watch take turns at the same call, and each counts by its quickest tenth.
For a check, a plugin adds up the time that a worker spends in starting the watch and in making its records.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean, median

PROCESSES, TURNS, CHECKS = 6, 40, 5
APP = """
import json, pathlib, subprocess, sys

def model():
    import torch, transformers
    sizes = dict(hidden_size=256, intermediate_size=688, num_hidden_layers=4, num_attention_heads=4, vocab_size=1000)
    llama, ids = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)), torch.arange(512)[None]
    return lambda: llama.generate(ids, min_new_tokens=64, max_new_tokens=64, do_sample=False, pad_token_id=0)

def child():
    return lambda: subprocess.check_call([sys.executable, "-c", "import asyncio, email.parser"])

def python():
    rows = [{"role": "user", "content": f"word {each}"} for each in range(20_000)]
    return lambda: sorted(json.loads(json.dumps(rows)), key=lambda row: row["content"])

def step(total):
    return total + 1

def calls():
    return lambda: sum(step(each) for each in range(200_000))

def files():
    paths = sorted(pathlib.Path("data").iterdir())
    return lambda: [len(set(path.read_text().split())) for path in paths]

def copies():
    import copy
    rows = [{"role": "user", "content": [each]} for each in range(5_000)]
    return lambda: copy.deepcopy(rows)
"""
TAKING_TURNS = """
import contextlib, os, pathlib, sys, time
from pytest_llmperf.machine.inputs.watching import Watch
watch = Watch(pathlib.Path.cwd(), os.environ, whole_tree=True) if sys.argv[2] == "watched" else None
call = getattr(__import__("app"), sys.argv[1])()
call()
with watch.timing() if watch else contextlib.nullcontext():
    for _ in sys.stdin:
        start = time.perf_counter()
        call()
        print(time.perf_counter() - start, flush=True)
    events = []
    sys.addaudithook(lambda event, _: events.append(event))
    call()
    print(len(events))
"""
ADDING_UP = """
import time
from pytest_llmperf.machine.inputs import connections, record, watching

def timed(owner, name):
    function = getattr(owner, name)
    def wrapper(*arguments, **keywords):
        start = time.perf_counter()
        try:
            return function(*arguments, **keywords)
        finally:
            with open("spent.log", "a") as log:
                print(time.perf_counter() - start, file=log)
    setattr(owner, name, wrapper)

timed(watching.Watch, "__init__"), timed(record, "of"), timed(connections, "any_since")
"""


def in_a_trial(work):
    def start(how):
        command = [sys.executable, "-c", TAKING_TURNS, work, how]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)

    ratios = []
    for _ in range(PROCESSES):
        with start("bare") as bare, start("watched") as watched:
            times = {bare: [], watched: []}
            for process in [bare, watched, watched, bare] * (TURNS // 2):
                process.stdin.write("\n")
                times[process].append(float(process.stdout.readline()))
            events = int(bare.communicate()[0])
            watched.communicate()
        without, with_it = (sorted(each)[TURNS // 10] for each in times.values())
        ratios.append(with_it / without)
    added = f"{geometric_mean(ratios) - 1:+.1%} ({min(ratios) - 1:+.1%} to {max(ratios) - 1:+.1%})"
    return f"{without * 1e3:.0f} ms | {events:,} | {added}"


def in_a_check(work):
    Path("test_it.py").write_text(f"import app\ndef test_it(llmperf):\n    llmperf.measure(app.{work}())")
    command = [sys.executable, "-m", "pytest", "-p", "llmperf", "-p", "adding_up", f"--llmperf-baselines={work}"]
    subprocess.run([*command, "--llmperf-update", "--llmperf-processes=2"], check=True, capture_output=True)
    checks = []
    for _ in range(CHECKS):
        Path("spent.log").unlink()
        start = time.perf_counter()
        subprocess.run([*command, "--llmperf", "--llmperf-processes=1"], capture_output=True)
        checks.append((time.perf_counter() - start, sum(map(float, Path("spent.log").read_text().split()))))
    whole_s, spent_s = map(median, zip(*checks, strict=True))
    return f"{whole_s:.1f} s | {spent_s * 1e3:.0f} ms, {spent_s / (whole_s - spent_s):.1%}"


if __name__ == "__main__":
    os.environ |= {"OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name, text in {"app.py": APP, "adding_up.py": ADDING_UP, "pytest.ini": ""}.items():
            Path(name).write_text(text)
        Path("data").mkdir()
        for number in range(100):
            Path("data", f"{number}.txt").write_text(" ".join(map(str, range(5_000))))
        print("| Work | A trial | Audited events | Added | A check | Of that, recording |\n" + "|---" * 6 + "|")
        for name in sys.argv[1:] or ("model", "child", "python", "calls", "files", "copies"):
            print(f"| `{name}` | {in_a_trial(name)} | {in_a_check(name)} |", flush=True)
