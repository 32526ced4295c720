"""A bare `llmperf bisect` on a slowdown that transformers really shipped: `python benchmarks/bisect_releases.py CASE`.

It makes a venv with pip, records the test on the good release, bumps transformers and three innocent packages, and runs
the command with empty caches. Then it prints the answer, the time, the new disk, and whether anything else changed.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

from live.neighbours import busy_loops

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
REPOSITORY = Path(__file__).parents[1]


def bytes_in(folder):
    """Each file once, however many hard links it has."""
    stats = [path.lstat() for path in folder.rglob("*")]
    return sum({stat.st_ino: stat.st_blocks * 512 for stat in stats}.values())


class Project:
    def __init__(self, folder):
        self.path, self.bin = folder / "project", folder / "venv/bin"
        self.environment = {
            key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "UV_CACHE_DIR")
        }

    def run(self, *command, check=True, **keywords):
        return subprocess.run(command, cwd=self.path, env=self.environment, check=check, text=True, **keywords)

    def pip(self, *arguments):
        return self.run(self.bin / "python", "-m", "pip", *arguments, stdout=subprocess.PIPE).stdout

    def state(self):
        return self.pip("freeze"), self.run("git", "status", "--short", stdout=subprocess.PIPE).stdout


def prepare(case, project):
    good, bad, workload = CASES[case]
    shutil.rmtree(project.path, ignore_errors=True)
    project.path.mkdir(parents=True)
    (project.path / "test_model.py").write_text(TEST.format(workload))
    project.run(sys.executable, "-m", "venv", project.bin.parent)
    needs = ["-r", REPOSITORY / "requirements/torch.txt", "accelerate", REPOSITORY]
    project.pip("install", *needs, f"transformers=={good}", *(f"{name}=={old}" for name, (old, _) in INNOCENT.items()))
    project.run(project.bin / "pytest", "-q", "--llmperf-update")
    project.pip("install", f"transformers=={bad}", *(f"{name}=={new}" for name, (_, new) in INNOCENT.items()))
    shutil.rmtree(project.path / "__pycache__", ignore_errors=True)
    project.run("git", "init", "--quiet")
    project.run("git", "add", "--all")


def measure(case, folder, loops):
    project, cache, answer = Project(folder), folder / "cache", folder / "answer.json"
    if (project.path / ".git").exists():
        project.pip("install", "--no-deps", "--force-reinstall", REPOSITORY)
    else:
        prepare(case, project)
    shutil.rmtree(cache, ignore_errors=True)
    project.environment["XDG_CACHE_HOME"] = str(cache)

    before, used, start_s = project.state(), resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    with busy_loops(loops, come_and_go=True) if loops else nullcontext():
        project.run(project.bin / "llmperf", "bisect", f"--json={answer}")
        wall_s, now = time.monotonic() - start_s, resource.getrusage(resource.RUSAGE_CHILDREN)

    print(f"\n{case}, transformers {' -> '.join(CASES[case][:2])}")
    print("answer   ", json.loads(answer.read_text())["culprits"])
    print(f"time      {wall_s:.0f} s, and {now.ru_utime + now.ru_stime - used.ru_utime - used.ru_stime:.0f} s of CPU")
    print(f"new disk  {bytes_in(cache) / 1e6:.0f} MB, with uv's cache")
    print("pip freeze and git status are", "the same" if project.state() == before else "DIFFERENT")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--keep", type=Path, help="keep the venv and the baseline in this folder, for the next run")
    parser.add_argument("--loops", type=int, default=0, help="run it beside so many busy loops that come and go")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        measure(arguments.case, Path(arguments.keep or name, arguments.case).absolute(), arguments.loops)
