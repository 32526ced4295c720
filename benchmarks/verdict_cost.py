"""What a verdict costs, in units of a bare script that imports, loads and generates 12 times.

    python benchmarks/verdict_cost.py [MODEL] [--unchanged N] [--innocent N] [--paired N]

It records the model with the default workload, and checks it: unchanged, after innocent commits, and in pairs with the
baseline's commit. The script runs before and after each part. optimum-benchmark runs beside the unchanged checks if it
is installed. That has its tracking of memory off, which starts further processes and would take most of its time.
"""

import argparse
import importlib.util
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

from pytest_llmperf.backends import random_models

TEST = """
import pytest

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
for _ in range(12):
    model.generate(ids, attention_mask=ids > 0, min_new_tokens=64, max_new_tokens=64, pad_token_id=0).tolist()
"""
OPTIMUM = """
import sys, torch
from optimum_benchmark import Benchmark, BenchmarkConfig, InferenceConfig, ProcessConfig, PyTorchConfig

if __name__ == "__main__":
    place = {"device": "cuda", "device_ids": "0"} if torch.cuda.is_available() else {"device": "cpu"}
    backend = PyTorchConfig(model=sys.argv[1], task="text-generation", torch_dtype="auto", **place)
    scenario = InferenceConfig(
        latency=True, memory=False, duration=0, warmup_runs=2, iterations=10,
        input_shapes={"batch_size": 1, "sequence_length": 512},
        generate_kwargs={"min_new_tokens": 64, "max_new_tokens": 64},
    )
    Benchmark.launch(BenchmarkConfig(name="peer", backend=backend, scenario=scenario, launcher=ProcessConfig()))
"""


class Project:
    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        files = {"test_model.py": TEST.format(model=model), "bare.py": BARE, "peer.py": OPTIMUM, "pytest.ini": ""}
        for name, source in (files | {".gitignore": "run.json\n__pycache__\n"}).items():
            (self.folder / name).write_text(source)
        self.run("git", "init")
        self.bare_s = None

    def run(self, *command):
        start_s = time.perf_counter()
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode in (0, int("pytest" in command)), done.stdout[-3000:] + done.stderr[-3000:]
        return time.perf_counter() - start_s

    def commit(self):
        self.run("git", "add", "--all")
        self.run("git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "commit", "-m", "Any")

    def pytest(self, *flags):
        seconds = self.run(sys.executable, "-m", "pytest", "--llmperf-json=run.json", *flags)
        (entry,) = json.loads((self.folder / "run.json").read_text())["tests"]
        trials = [len(each["trials"]) + each.get("dropped", 0) for each in entry["measurement"]["processes"]]
        how = "pairs" if entry.get("paired") else "processes"
        print(f"  {seconds:.0f} s: {entry['verdict']} ({entry['reason']}), {how} of {trials} trials", flush=True)
        return seconds

    def after_an_innocent_commit(self):
        with (self.folder / "test_model.py").open("a") as file:
            file.write("\nUNUSED = 1\n")
        self.commit()
        return self.pytest("--llmperf")

    def part(self, title, runs, run):
        """Returns the mean seconds."""
        if not runs:
            return None
        before_s = self.bare_s or self.run(sys.executable, "bare.py", self.model)
        seconds = mean(run() for _ in range(runs))
        self.bare_s = self.run(sys.executable, "bare.py", self.model)
        ratio = seconds / mean([before_s, self.bare_s])
        print(f"{title}: {ratio:.2f} times the script's {before_s:.1f} and {self.bare_s:.1f} s", flush=True)
        return seconds


def main(project, arguments):
    project.run(sys.executable, "-c", "from transformers import LlamaForCausalLM")  # Fills the caches.
    project.part("A recording", 1, lambda: project.pytest("--llmperf-update"))
    project.commit()
    seconds = project.part("A green check", arguments.unchanged, lambda: project.pytest("--llmperf"))
    if seconds and importlib.util.find_spec("optimum_benchmark"):
        print(f"  {seconds / project.run(sys.executable, 'peer.py', project.model):.2f} times optimum-benchmark")
    project.part("After an innocent commit", arguments.innocent, project.after_an_innocent_commit)
    project.part("Settled by pairs", arguments.paired, lambda: project.pytest("--llmperf-against=baseline"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for flag, runs in {"--unchanged": 3, "--innocent": 10, "--paired": 1}.items():
        parser.add_argument(flag, type=int, default=runs)
    arguments = parser.parse_args()
    name = arguments.model
    model = str(random_models.checkpoint(name, "dense", print)) if name.startswith(random_models.PREFIX) else name
    with tempfile.TemporaryDirectory() as temporary:
        main(Project(Path(temporary), model), arguments)
