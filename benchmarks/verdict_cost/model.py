"""What recording and checking a model cost, in units of a bare script.

The script imports, loads and generates 12 times. It runs first and last, since a shared host changes its speed. The
model is recorded with the default workload, and each part is one check: `green` of unchanged code, `innocent` of an
innocent commit, `against` the same with the old code forced to run, `red` of a commit that is 9% slower, and `fine` of
one that is 5% slower at a tolerance of 1%. Each run is followed by where its time went.
"""

import json
from contextlib import nullcontext
from statistics import mean

from benchmarks import ROOT
from benchmarks.neighbours import gpu_memory_taken
from benchmarks.project import opened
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
BARE = """
import sys, torch
from transformers import AutoModelForCausalLM

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], torch_dtype="auto", device_map=device)
ids = torch.randint(300, 1600, (1, 512), device=device)
for _ in range(int(sys.argv[2])):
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


def bare_s(project, model):
    seconds = project.run(project.python, "-c", BARE, model, "12").seconds
    print(f"the script: {seconds:.1f} s", flush=True)
    return seconds


def record(project, model):
    stages = (ROOT / "benchmarks/samples/stages.py").read_text()
    return project.record({"test_model.py": TEST.format(model=model), "conftest.py": stages, "app.py": "SHARE = 0\n"})


def check(project, part):
    share, flags = PARTS[part]
    project.restore()
    if share is not None:
        project.commit({"app.py": f"SHARE = {share}  # Changed.\n"})
    return project.pytest(*flags)


def show(project, title, run):
    (entry,) = run.entries
    (project.folder / "run.json").replace(project.folder / f"{title}.json")
    trials = [len(each["trials"]) for each in entry["measurement"]["processes"]]
    decode, how = entry["metrics"]["tokens_per_second"], "pairs" if entry.get("paired") else "workers"
    print(f"{title}: {run.seconds:.0f} s, {entry['verdict']} ({entry['reason']}), {how} of {trials} trials")
    if decode["interval"]:
        print("  decode {:+.1%}, between {:+.1%} and {:+.1%}".format(decode["change"], *decode["interval"]))
    stages = json.loads(run.output.rpartition("stages: ")[2].splitlines()[0])
    print("  " + ", ".join(f"{name} {spent_s:.1f} s" for name, spent_s in stages.items()), flush=True)
    return title, run.seconds


def add_arguments(parser):
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=["green", "against", "red"])
    parser.add_argument("--free-gib", type=int, help="let another job take all but so much of the GPU's memory")
    parser.add_argument("--keep", metavar="FOLDER", help="keep the run files, and the baseline for a later call")


def main(asked):
    model, times = asked.model, []
    if model.startswith(random_models.PREFIX):
        model = str(random_models.checkpoint(model, "dense", print))
    with opened(asked.keep) as project, gpu_memory_taken(free_gib=asked.free_gib) if asked.free_gib else nullcontext():
        if not project.is_recorded:
            project.run(project.python, "-c", BARE, model, "1")  # Fetches the model, and fills the caches.
        first_s = bare_s(project, model)
        if not project.is_recorded:
            times.append(show(project, "recording", record(project, model)))
        times += [show(project, part, check(project, part)) for part in asked.parts]
        script_s = mean([first_s, bare_s(project, model)])
    print(", ".join(f"{part} {seconds / script_s:.2f}" for part, seconds in times), "times the script")
