"""A bare `llmperf bisect` on a slowdown that transformers really shipped.

It makes a venv with pip, records the test on the good release, bumps transformers and three innocent packages, and runs
the command with empty caches. Then it prints the answer, the time, the new disk, and whether anything else changed.
"""

import json
import resource
import shutil
import sys

from benchmarks import ROOT
from benchmarks.neighbours import busy_loops
from benchmarks.project import opened

CASES = {
    "padded-batch": ("4.51.3", "4.55.4", "prompt_tokens=[512, 496, 480, 464], new_tokens=16"),
    "mask-buffer": ("4.36.2", "4.38.2", 'options={"max_position_embeddings": 4096}, prompt_tokens=64, new_tokens=8'),
}
INNOCENT = {"tqdm": ("4.66.1", "4.67.1"), "regex": ("2024.5.15", "2024.11.6"), "requests": ("2.31.0", "2.32.3")}
TEST = """\
import pytest


@pytest.mark.llmperf(model="random:llama-tiny", device="cpu", {})
def test_model(llmperf):
    llmperf.measure()
"""


def pip(project, *arguments):
    return project.run(project.python, "-m", "pip", *arguments).output


def prepare(project, case):
    good, bad, workload = CASES[case]
    project.run(sys.executable, "-m", "venv", project.python.parents[1])
    needs = ["-r", ROOT / "requirements/torch.txt", "accelerate", ROOT, f"transformers=={good}"]
    pip(project, "install", *needs, *(f"{name}=={old}" for name, (old, _) in INNOCENT.items()))
    project.record({"test_model.py": TEST.format(workload)})
    pip(project, "install", f"transformers=={bad}", *(f"{name}=={new}" for name, (_, new) in INNOCENT.items()))


def state(project):
    return pip(project, "freeze"), project.git("status", "--short").output


def bytes_in(folder):
    """Each file once, however many hard links it has."""
    stats = [path.lstat() for path in folder.rglob("*")]
    return sum({stat.st_ino: stat.st_blocks * 512 for stat in stats}.values())


def children_cpu_s():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def add_arguments(parser):
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--loops", type=int, default=0, help="run it beside so many busy loops that come and go")
    parser.add_argument("--keep", metavar="FOLDER", help="keep the venv and the baseline for a later call")


def main(asked):
    with opened(asked.keep and f"{asked.keep}/{asked.case}") as project:
        project.python, cache, answer = (project.folder / name for name in ("venv/bin/python", "cache", "answer.json"))
        for name in ("PYTHONPATH", "UV_CACHE_DIR"):
            project.environment.pop(name, None)
        if project.is_recorded:
            pip(project, "install", "--no-deps", "--force-reinstall", ROOT)
        else:
            prepare(project, asked.case)
        shutil.rmtree(cache, ignore_errors=True)
        project.environment["XDG_CACHE_HOME"] = str(cache)
        before, before_s = state(project), children_cpu_s()
        with busy_loops(asked.loops):
            run = project.run(project.python.with_name("llmperf"), "bisect", f"--json={answer}")
            cpu_s = children_cpu_s() - before_s
        print(f"{run.output}\n{asked.case}, transformers {' -> '.join(CASES[asked.case][:2])}")
        print("answer   ", json.loads(answer.read_text())["culprits"])
        print(f"time      {run.seconds:.0f} s, and {cpu_s:.0f} s of CPU")
        print(f"new disk  {bytes_in(cache) / 1e6:.0f} MB, with uv's cache")
        print("pip freeze and git status are", "the same" if state(project) == before else "DIFFERENT")
