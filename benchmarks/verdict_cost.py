"""What a verdict costs, in units of a bare script that imports, loads and generates 12 times.

    python benchmarks/verdict_cost.py [MODEL] [--parts green against red ...] [--keep FOLDER]

It records the model with the default workload, and then runs each part. The script runs first and last. Each run is
followed by where its time went, going by the latest order that pytest had given a worker.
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

# After each forward pass, a slowed model waits for a share of the time since the last one.
TEST = """
import time
import app

def test_model(llmperf, llmperf_models):
    handle, since = llmperf_models.load({model!r}), [0.0]

    def restart():
        since[0] = time.perf_counter()

    def waste(*_):
        end = since[0] + (1 + app.SHARE) * (time.perf_counter() - since[0])
        while time.perf_counter() < end:
            pass
        restart()

    handle.model.register_forward_hook(waste)
    llmperf.measure(handle, setup=restart)
"""
PROFILE = """
import collections, json, sys, time

STAGES = {"FirstCall": "first calls", "WarmUp": "warm-up", "Go": "trials", "Stop": "memory and new lengths",
          "Pooled": "counting", "Decision": "ending", "Job": "starting"}
spent, latest = collections.Counter(), ["starting", time.monotonic()]

def note(stage):
    spent[latest[0]] += time.monotonic() - latest[1]
    latest[:] = stage or latest[0], time.monotonic()

def pytest_configure(config):
    if not config.pluginmanager.has_plugin("llmperf-worker"):
        from pytest_llmperf.runner.worker_process import WorkerProcess

        def send(self, order, send=WorkerProcess.send):
            note(STAGES.get(type(order).__name__))
            send(self, order)

        WorkerProcess.send = send
        config.add_cleanup(lambda: (note(None), print("profile", json.dumps(spent), file=sys.stderr)))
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
# The slowdown of a commit, or None for no commit, and the flags.
PARTS = {
    "green": (None, ["--llmperf"]),
    "innocent": (0, ["--llmperf"]),
    "against": (0, ["--llmperf-against=baseline"]),
    "red": (0.09, ["--llmperf"]),
    "fine": (0.05, ["--llmperf", "--llmperf-tolerance=1%"]),
}


class Project:
    def __init__(self, folder, model):
        self.folder, self.model = folder, model

    def run(self, *command):
        start_s = time.perf_counter()
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode in (0, int("pytest" in command)), done.stdout[-3000:] + done.stderr[-3000:]
        return time.perf_counter() - start_s, done

    def commit(self):
        self.run("git", "add", "--all")
        self.run("git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "commit", "-m", "Any")

    def pytest(self, title, *flags):
        seconds, done = self.run(sys.executable, "-m", "pytest", f"--llmperf-json=../{title}.json", *flags)
        (entry,) = json.loads((self.folder.parent / f"{title}.json").read_text())["tests"]
        trials = [len(each["trials"]) for each in entry["measurement"]["processes"]]
        decode, how = entry["metrics"]["tokens_per_second"], "pairs" if entry.get("paired") else "workers"
        print(f"{title}: {seconds:.0f} s, {entry['verdict']} ({entry['reason']}), {how} of {trials} trials")
        if decode["interval"]:
            print("  decode {:+.1%}, between {:+.1%} and {:+.1%}".format(decode["change"], *decode["interval"]))
        profile = json.loads(done.stderr.rpartition("profile ")[2])
        print("  " + ", ".join(f"{name} {spent:.1f} s" for name, spent in profile.items()), flush=True)
        return seconds

    def bare(self):
        seconds, _ = self.run(sys.executable, "bare.py", self.model)
        print(f"the script: {seconds:.1f} s", flush=True)
        return seconds

    def record(self):
        files = {"test_model.py": TEST.format(model=self.model), "conftest.py": PROFILE, "app.py": "SHARE = 0\n"}
        for name, source in (files | {"pytest.ini": "", ".gitignore": "__pycache__\n"}).items():
            (self.folder / name).write_text(source)
        self.run("git", "init")
        seconds = self.pytest("recording", "--llmperf-update")
        self.commit()
        self.run("git", "tag", "recorded")
        return seconds

    def check(self, part):
        share, flags = PARTS[part]
        self.run("git", "reset", "--hard", "recorded")
        if share is not None:
            (self.folder / "app.py").write_text(f"SHARE = {share}  # Changed.\n")
            self.commit()
        return self.pytest(part, *flags)


def main(project, parts):
    times = []
    if not project.folder.exists():
        project.folder.mkdir(parents=True)
        (project.folder / "bare.py").write_text(BARE)
        (project.folder / "fill.py").write_text(BARE.replace("range(12)", "range(1)"))
        project.run(sys.executable, "fill.py", project.model)  # Fetches the model, and fills the caches.
    first_s = project.bare()
    if not (project.folder / ".git").exists():
        times.append(("recording", project.record()))
    times += [(part, project.check(part)) for part in parts]
    script_s = mean([first_s, project.bare()])
    print(", ".join(f"{part} {seconds / script_s:.2f}" for part, seconds in times), "times the script")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=["green", "against", "red"])
    parser.add_argument("--keep", type=Path, help="keep the project and its baseline here, for a later call")
    arguments = parser.parse_args()
    name = arguments.model
    model = str(random_models.checkpoint(name, "dense", print)) if name.startswith(random_models.PREFIX) else name
    with tempfile.TemporaryDirectory() as temporary:
        main(Project(Path(arguments.keep or temporary).absolute() / "project", model), arguments.parts)
