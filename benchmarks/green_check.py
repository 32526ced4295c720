"""A green `pytest --llmperf` of one model, in turns with a bare script and, if it is installed, optimum-benchmark.

    python benchmarks/green_check.py [MODEL] [TURNS]

The script imports, loads, and runs as many generations as the check did, counting its short ones by their tokens.
optimum-benchmark gets the same first call and warm-ups, and the same number of trials. Its tracking of memory is
off, since that starts further processes and would take most of its time.
The exit status is 1 if the check takes over 1.25 times as long as the script, or longer than optimum-benchmark.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from pytest_llmperf.backends import random_models

TEST = """
import os, pytest

if os.environ["IMPORTS"] == "torch":
    import torch
    from transformers import AutoModelForCausalLM

@pytest.mark.llmperf(model={model!r})
def test_model(llmperf):
    llmperf.measure()
"""
BARE = """
import sys, torch
from transformers import AutoModelForCausalLM

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], torch_dtype="auto", device_map=device)
ids = torch.randint(300, 1600, (1, 512), device=device)
for tokens in map(int, sys.argv[2:]):
    model.generate(ids, attention_mask=ids > 0, min_new_tokens=tokens, max_new_tokens=tokens, pad_token_id=0).tolist()
"""
OPTIMUM = """
import sys, torch
from optimum_benchmark import Benchmark, BenchmarkConfig, InferenceConfig, ProcessConfig, PyTorchConfig

if __name__ == "__main__":
    place = {"device": "cuda", "device_ids": "0"} if torch.cuda.is_available() else {"device": "cpu"}
    backend = PyTorchConfig(model=sys.argv[1], task="text-generation", torch_dtype="auto", **place)
    scenario = InferenceConfig(
        latency=True, memory=False, duration=0, warmup_runs=int(sys.argv[2]), iterations=int(sys.argv[3]),
        input_shapes={"batch_size": 1, "sequence_length": 512},
        generate_kwargs={"min_new_tokens": 64, "max_new_tokens": 64},
    )
    Benchmark.launch(BenchmarkConfig(name="peer", backend=backend, scenario=scenario, launcher=ProcessConfig()))
"""
# What the test's module imports, which the parent then imports too.
IMPORTS = ("nothing", "torch")


def seconds(folder, *arguments, imports="nothing"):
    start = time.perf_counter()
    command, environment = [sys.executable, *map(str, arguments)], os.environ | {"IMPORTS": imports}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return time.perf_counter() - start


def turn(folder, model, imports):
    """Seconds by side, or `None` if the check was not green at once, as on a machine that is not calm."""
    check_s = seconds(folder, "-m", "pytest", "--llmperf", "--llmperf-json=run.json", imports=imports)
    test = f"a test that imports {imports}"
    (entry,) = json.loads((folder / "run.json").read_text())["tests"]
    process, *more = entry["measurement"]["processes"]
    if entry["verdict"] != "pass" or more:
        print(f"{test}: {entry['verdict']} after {len(more) + 1} processes and {check_s:.1f} s, so it is left out")
        return None
    warm, trials = 1 + process["warmups"], len(process["trials"]) + process.get("dropped", 0)
    short = [len(trial["waits_us"]) for trial in process.get("unseen", []) + process.get("seen_again", [])]
    found = {"check": check_s, "bare": seconds(folder, "bare.py", model, *[64] * (warm + trials + 1), *short)}
    if imports == "nothing" and importlib.util.find_spec("optimum_benchmark"):
        found["optimum-benchmark"] = seconds(folder, "peer.py", model, warm, trials)
    print(f"{test}: {trials} trials;", ", ".join(f"{side} {value:.1f} s" for side, value in found.items()), flush=True)
    return found


def main(name="random:llama-tiny", turns=5):
    model = str(random_models.checkpoint(name, "dense", print)) if name.startswith(random_models.PREFIX) else name
    missed = False
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for file, source in {"test_model.py": TEST.format(model=model), "bare.py": BARE, "peer.py": OPTIMUM}.items():
            (folder / file).write_text(source)
        seconds(folder, "-m", "pytest", "--llmperf-update", "--llmperf-processes=3")
        for imports in IMPORTS:
            green = [found for _ in range(int(turns)) if (found := turn(folder, model, imports))]
            for side, most in (("bare", 1.25), ("optimum-benchmark", 1)):
                if ratios := [found["check"] / found[side] for found in green if side in found]:
                    print(f"importing {imports}: {median(ratios):.2f} times as long as {side}, in {len(green)} turns")
                    missed |= median(ratios) > most
            missed |= not green
    return missed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
