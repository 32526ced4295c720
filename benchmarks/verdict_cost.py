"""What a verdict costs, in units of a bare script that imports, loads and generates 12 times.

    python benchmarks/verdict_cost.py [MODEL] [--unchanged N] [--innocent N] [--paired N]

It records the model with the default workload, and checks it: unchanged, after innocent commits, and in pairs with the
baseline's commit. The script runs before and after each part. Each run is followed by where its time went, as far as
its run file tells: of pairs, that holds only the new side.
"""

import argparse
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


class Project:
    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        files = {"test_model.py": TEST.format(model=model), "bare.py": BARE, "pytest.ini": ""}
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
        processes = entry["measurement"]["processes"]
        trials = [len(each["trials"]) + each.get("dropped", 0) for each in processes]
        how = "pairs" if entry.get("paired") else "processes"
        print(f"  {seconds:.0f} s: {entry['verdict']} ({entry['reason']}), {how} of {trials} trials")
        print("    " + ", ".join(f"{name} {spent:.0f} s" for name, spent in profile(processes).items()), flush=True)
        return seconds

    def bare(self):
        self.bare_s = self.run(sys.executable, "bare.py", self.model)
        print(f"  {self.bare_s:.1f} s: the script", flush=True)
        return self.bare_s

    def after_an_innocent_commit(self):
        with (self.folder / "test_model.py").open("a") as file:
            file.write("\nUNUSED = 1\n")
        self.commit()
        return self.pytest("--llmperf")

    def part(self, title, runs, run):
        if runs:
            before_s = self.bare_s or self.bare()
            seconds = mean(run() for _ in range(runs))
            print(f"{title}: {seconds / mean([before_s, self.bare()]):.2f} times the script", flush=True)


def profile(processes):
    def seconds(*lists):
        return sum(sum(trial["waits_us"]) for each in processes for name in lists for trial in each.get(name, ())) / 1e6

    return {
        "loading": sum(each.get("load_s") or 0 for each in processes),
        "first calls": sum(each["first_call_s"] for each in processes),
        "trials": seconds("trials", "dropped_trials"),
        "new lengths": seconds("unseen", "seen_again"),
    }


def main(project, arguments):
    project.run(sys.executable, "bare.py", project.model)  # Fetches the model, and fills the caches.
    project.part("A recording", 1, lambda: project.pytest("--llmperf-update"))
    project.commit()
    project.part("A green check", arguments.unchanged, lambda: project.pytest("--llmperf"))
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
