"""What watching a test's inputs, such as its files and functions, adds to a trial.

Pairs of processes with and without the watch take turns at the same call, and each counts by its quickest tenth.
"""

import subprocess
import sys
from statistics import geometric_mean

from benchmarks.project import opened

TURNS = 40
APP = """
def model():
    import torch, transformers
    sizes = dict(hidden_size=256, intermediate_size=688, num_hidden_layers=4, num_attention_heads=4, vocab_size=1000)
    llama, ids = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)), torch.arange(512)[None]
    return lambda: llama.generate(ids, min_new_tokens=64, max_new_tokens=64, do_sample=False, pad_token_id=0)

def step(total):
    return total + 1

def calls():
    return lambda: sum(step(each) for each in range(200_000))

def deepcopy():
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
"""
WORK = ("model", "calls", "deepcopy")


def ratio_of_a_pair(project, work):
    def start(how):
        command, environment = [sys.executable, "-c", TAKING_TURNS, work, how], project.environment
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        return subprocess.Popen(command, cwd=project.path, env=environment | {"OMP_NUM_THREADS": "1"}, **pipes)

    with start("bare") as bare, start("watched") as watched:
        times = {bare: [], watched: []}
        for process in [bare, watched, watched, bare] * (TURNS // 2):
            process.stdin.write("\n")
            times[process].append(float(process.stdout.readline()))
    bare_s, watched_s = (sorted(each)[TURNS // 10] for each in times.values())
    return watched_s / bare_s


def add_arguments(parser):
    parser.add_argument("--work", nargs="+", choices=WORK, default=WORK)
    parser.add_argument("--pairs", type=int, default=6)


def main(asked):
    with opened() as project:
        project.write({"app.py": APP})
        for work in asked.work:
            ratios = [ratio_of_a_pair(project, work) for _ in range(asked.pairs)]
            pairs = f"pairs from {min(ratios) - 1:+.1%} to {max(ratios) - 1:+.1%}"
            print(f"{work}: {geometric_mean(ratios) - 1:+.1%} ({pairs})", flush=True)
