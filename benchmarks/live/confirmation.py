"""Live verdicts of plain `pytest --llmperf` on a slowdown in native code that adds no call.

    python benchmarks/live/confirmation.py FOLDER --work quick --runs 10 --beside nothing busy-loops

Each run makes a commit, or installs a wheel's new release, that is innocent or 15% slower, and checks it against one
baseline from the idle machine. With `--by variable` nothing changes but a variable that no baseline records. FOLDER
keeps the project and the results, so a later call adds to them.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
import zipfile
from collections import Counter, defaultdict
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from statistics import mean, median

from neighbours import bursts_on_the_gpu, busy_loops

SHARES = {"innocent": 0.0, "slower": 0.15}
NEIGHBOURS = {
    "nothing": nullcontext,
    "busy-loops": lambda: busy_loops(3, come_and_go=True),
    "gpu-job": bursts_on_the_gpu,
}
HEAD = """\
import os, time
from hashlib import pbkdf2_hmac
import app, pytest, toy_kernel

SHARE = app.SHARE + toy_kernel.SHARE + float(os.environ.get("unrecorded_share", 0))
"""
QUICK = """
def answer():
    for token in range(8):
        pbkdf2_hmac("sha256", b"", b"", round((1 + SHARE) * (0.002 if token else 0.008) / ROUND_S))
        yield token

def test_work(llmperf):
    llmperf.measure(answer)
"""
# After each forward pass, one native call takes a share of the time since the last. With no share it is called too.
MODEL = """
def test_work(llmperf, llmperf_models):
    handle = llmperf_models.load({model!r})
    clock, since = time.perf_counter if handle.model.device.type == "cuda" else time.thread_time, [0.0]

    def restart():
        since[0] = clock()

    def waste(*_):
        pbkdf2_hmac("sha256", b"", b"", 1 + int(SHARE * (clock() - since[0]) / ROUND_S))
        restart()

    handle.model.register_forward_hook(waste)
    llmperf.measure(handle, prompt_tokens={prompt_tokens}, new_tokens=8, setup=restart)
"""
# It has a figure for each gate on new inputs, loading, an idle server and pauses.
SERVED = f"""
import sys

def test_work(llmperf, llmperf_models):
    command = [sys.executable, {str(Path(__file__).resolve().parents[2] / "tests/support/paced_server.py")!r}]
    first_s = f"--first={{0.03 * (1 + SHARE)}}"
    server = llmperf_models.serve([*command, "--port={{port}}", "--load-mib=100", first_s], model="m")
    llmperf.under_load(server, users=4, requests=40, new_tokens=8)
"""
WORK = {
    "served": SERVED,
    "prompts": MODEL.replace("prompt_tokens={prompt_tokens}", "prompts=['word ' * n for n in (4, 8, 16, 32)]").format(
        model="random:llama-tiny"
    ),
    "quick": QUICK,
    "llama-tiny": MODEL.format(model="random:llama-tiny", prompt_tokens=64),
    "llama-1b": MODEL.format(model="random:llama-1b", prompt_tokens=512),
}


class Project:
    def __init__(self, folder):
        self.path, self.site, self.wheels = (folder / name for name in ("project", "site", "wheels"))
        paths = os.pathsep.join(filter(None, [str(self.site), os.environ.get("PYTHONPATH")]))
        ours = {"PYTHONPATH": paths, "PIP_FIND_LINKS": str(self.wheels), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        self.environment = os.environ | ours

    def record(self, work):
        for each in (self.path, self.wheels):
            each.mkdir(parents=True)
        (self.path / "pytest.ini").write_text("[pytest]\naddopts = -p llmperf\n")
        (self.path / ".gitignore").write_text("__pycache__\n")
        (self.path / "test_work.py").write_text(f"{HEAD}ROUND_S = {round_s():.3g}\n{WORK[work]}")
        (self.path / "app.py").write_text("SHARE = 0\n")
        self.install("1", 0)
        self.git("init")
        self.pytest("--llmperf-update")
        self.git("add", "--all")
        self.git("commit", "-m", "Record")
        self.git("tag", "recorded")

    def check(self, brought_by, share):
        self.git("reset", "--hard", "recorded")
        shutil.rmtree(self.path / "__pycache__", ignore_errors=True)
        self.install(*((f"2.{round(100 * share)}", share) if brought_by == "wheel" else ("1", 0)))
        self.environment["unrecorded_share"] = str(share if brought_by == "variable" else 0)
        if brought_by == "commit":
            (self.path / "app.py").write_text(f"SHARE = {share}  # Changed.\n")
            self.git("commit", "--all", "-m", "Change")
        return self.pytest("--llmperf")

    def install(self, version, share):
        info = f"toy_kernel-{version}.dist-info"
        files = {
            "toy_kernel.py": f"SHARE = {share}\n",
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: toy-kernel\nVersion: {version}\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        }
        files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"])
        shutil.rmtree(self.site, ignore_errors=True)
        with zipfile.ZipFile(self.wheels / f"toy_kernel-{version}-py3-none-any.whl", "w") as wheel:
            for name, text in files.items():
                wheel.writestr(name, text)
            wheel.extractall(self.site)

    def git(self, *arguments):
        command = ["git", "-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.invalid", *arguments]
        subprocess.run(command, cwd=self.path, check=True, capture_output=True)

    def pytest(self, flag):
        results = self.path.with_name("run.json")
        results.unlink(missing_ok=True)
        command, start_s = [sys.executable, "-m", "pytest", flag, f"--llmperf-json={results}"], time.monotonic()
        done = subprocess.run(command, cwd=self.path, env=self.environment, capture_output=True, text=True)
        if not (results.exists() and (tests := json.loads(results.read_text())["tests"])):
            sys.exit(done.stdout + done.stderr)
        return {"seconds": time.monotonic() - start_s, "entry": tests[0], "output": done.stdout}


def round_s():
    from hashlib import pbkdf2_hmac

    def once():
        start_s = time.perf_counter()
        pbkdf2_hmac("sha256", b"", b"", 20_000)
        return (time.perf_counter() - start_s) / 20_000

    return median(once() for _ in range(50))


def print_rates(rows):
    groups = defaultdict(list)
    for row in rows:
        groups[row["beside"], row["change"], row["brought_by"]].append(row)
    print(
        "| Beside | Change | By | Runs | Red | Inconclusive | Pass | Pairs | Seconds | Decode, as judged |\n"
        + "|---" * 10
        + "|"
    )
    for key, own in sorted(groups.items()):
        count = Counter(row["entry"]["verdict"] for row in own)
        pairs = mean(row["entry"].get("paired", {}).get("pairs", 0) for row in own)
        judged = median(row["entry"]["metrics"]["tokens_per_second"]["change"] for row in own)
        cells = [*key, len(own), *(count[verdict] for verdict in ("regressed", "inconclusive", "pass")), f"{pairs:.1f}"]
        print(
            "| " + " | ".join(map(str, [*cells, round(median(row["seconds"] for row in own)), f"{judged:+.0%}"])) + " |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--work", choices=WORK, default="quick")
    parser.add_argument("--runs", type=int, default=10)
    for name, choices in {"beside": NEIGHBOURS, "change": SHARES, "by": ("commit", "wheel", "variable")}.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=list(choices)[:2])
    asked = parser.parse_args()
    project = Project(asked.folder.resolve())
    if not project.path.exists():
        project.record(asked.work)
    with (asked.folder / "results.jsonl").open("a+") as results:
        for _, beside, change, brought_by in product(range(asked.runs), asked.beside, asked.change, asked.by):
            with NEIGHBOURS[beside]():
                row = project.check(brought_by, SHARES[change])
            print(
                json.dumps({"beside": beside, "change": change, "brought_by": brought_by, **row}),
                file=results,
                flush=True,
            )
            entry = row["entry"]
            print(beside, change, brought_by, entry["verdict"], entry["reason"], entry.get("paired"), file=sys.stderr)
        results.seek(0)
        print_rates(map(json.loads, results))


if __name__ == "__main__":
    main()
