"""Where the lasting difference between processes comes from: `python benchmarks/between_processes.py [MODEL]`.

Groups of processes that were started in different ways take turns in random order, one generation each. For each
group it prints the standard deviation of its members' lasting speed, less what the noise between turns explains.
Forks that vary less than fresh processes share their parent's luck, and are no separate samples.
"""

import argparse
import os
import random
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np

from pytest_llmperf.backends import random_models

WORKER = """
import os, sys, time, torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM

*others, own = map(int, sys.argv[2:])
numbers, own = {*others, own}, next((each for each in others if not os.fork()), own)
for each in numbers - {own}:
    os.close(each)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map=device)
ids = torch.arange(300, 332, device=device)[None]
if "CORE" in os.environ:  # Only now, or the group would import on one core too.
    os.sched_setaffinity(0, {int(os.environ["CORE"])})
while os.read(own, 1):
    start_s = time.perf_counter()
    model.generate(ids, attention_mask=ids > 0, min_new_tokens=8, max_new_tokens=8, pad_token_id=0).tolist()
    os.write(own, b"%f" % (time.perf_counter() - start_s))
"""
SEED = ["env", "PYTHONHASHSEED=0"]
GROUPS = {
    "fresh": [],
    "one hash seed": SEED,
    "one hash seed, and fixed addresses": [*SEED, "setarch", "--addr-no-randomize"],
    "one core": ["env", "CORE=1"],
    "forks of one process": None,
}


def start(stack, model, prefix, count):
    ours, theirs = zip(*(socket.socketpair() for _ in range(count)), strict=True)
    numbers = [each.fileno() for each in theirs]
    for given in [numbers] if prefix is None else [[each] for each in numbers]:
        command = [*(prefix or ()), sys.executable, "-c", WORKER, model, *map(str, given)]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        stack.enter_context(subprocess.Popen(command, pass_fds=given, env=environment))
    for each in theirs:
        each.close()
    return [stack.enter_context(each) for each in ours]


def turn(members):
    seconds = {}
    for member in random.sample(members, len(members)):
        member.send(b".")
        seconds[member] = float(member.recv(100))
    return [seconds[member] for member in members]


def main(model, count, seconds):
    with ExitStack() as stack:
        members = [member for prefix in GROUPS.values() for member in start(stack, model, prefix, count)]
        for _ in range(3):
            turn(members)
        end_s, turns = time.monotonic() + seconds, []
        while time.monotonic() < end_s:
            turns.append(turn(members))
    times = np.log(turns)
    times -= np.median(times, axis=1, keepdims=True)
    # Each half of the turns gives a member's speed. What the halves agree on lasts.
    halves = [np.median(times[half::2], axis=0).reshape(-1, count) for half in (0, 1)]
    for title, first, second in zip(GROUPS, *halves, strict=True):
        lasting = np.sqrt(max(np.cov(first, second)[0, 1], 0))
        print(f"{title}: {lasting:.2%} between members, {np.mean([first, second]):+.2%} against all")
    print(f"one of {len(times)} turns: {1.48 * np.median(abs(times - np.median(times, axis=0))):.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="random:llama-tiny")
    parser.add_argument("--processes", type=int, default=8)
    parser.add_argument("--seconds", type=int, default=120)
    arguments = parser.parse_args()
    main(str(random_models.checkpoint(arguments.model, "dense", print)), arguments.processes, arguments.seconds)
