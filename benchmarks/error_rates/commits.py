"""Verdicts of `pytest --llmperf` on changes that are innocent or 15% slower.

The slowdown is in native code and adds no call, so only the times can show it. A commit or a wheel's new release brings
each change. With `--by variable`, nothing changes but a variable that no baseline records. Record on an idle machine.
"""

import json
import shutil
import sys
import zipfile
from collections import Counter, defaultdict
from contextlib import nullcontext
from hashlib import pbkdf2_hmac
from itertools import product
from statistics import mean, median

from benchmarks import PACED_SERVER
from benchmarks.clock import median_s
from benchmarks.neighbours import bursts_on_the_gpu, busy_loops
from benchmarks.project import opened

SHARES = {"innocent": 0.0, "slower": 0.15}
NEIGHBOURS = {"nothing": nullcontext, "busy-loops": lambda: busy_loops(3), "gpu-job": bursts_on_the_gpu}
HEAD = """\
import os, sys, time
from hashlib import pbkdf2_hmac
import app, toy_kernel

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
    handle = llmperf_models.load({!r})
    clock, since = time.perf_counter if handle.model.device.type == "cuda" else time.thread_time, [0.0]

    def restart():
        since[0] = clock()

    def waste(*_):
        pbkdf2_hmac("sha256", b"", b"", 1 + int(SHARE * (clock() - since[0]) / ROUND_S))
        restart()

    handle.model.register_forward_hook(waste)
    llmperf.measure(handle, {}, new_tokens=8, setup=restart)
"""
# It has a figure for each gate on new inputs, loading, an idle server and pauses.
SERVED = f"""
def test_work(llmperf, llmperf_models):
    flags = ["--port={{port}}", "--load-mib=100", f"--first={{0.03 * (1 + SHARE)}}"]
    server = llmperf_models.serve([sys.executable, {PACED_SERVER!r}, *flags], model="m")
    llmperf.under_load(server, users=4, requests=40, new_tokens=8)
"""
WORK = {
    "quick": QUICK,
    "served": SERVED,
    "prompts": MODEL.format("random:llama-tiny", "prompts=['word ' * n for n in (4, 8, 16, 32)]"),
    "llama-tiny": MODEL.format("random:llama-tiny", "prompt_tokens=64"),
    "llama-1b": MODEL.format("random:llama-1b", "prompt_tokens=512"),
}


def install(project, version, share):
    """Leaves the wheel where the old side finds it, so that no index is needed."""
    info = f"toy_kernel-{version}.dist-info"
    files = {
        "toy_kernel.py": f"SHARE = {share}\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: toy-kernel\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"])
    site, wheels = project.folder / "site", project.folder / "wheels"
    shutil.rmtree(site, ignore_errors=True)
    wheels.mkdir(exist_ok=True)
    with zipfile.ZipFile(wheels / f"toy_kernel-{version}-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
        wheel.extractall(site)


def record(project, work):
    round_s = median_s(lambda: pbkdf2_hmac("sha256", b"", b"", 20_000), 50) / 20_000
    install(project, "1", 0)
    project.record({"test_work.py": f"{HEAD}ROUND_S = {round_s:.3g}\n{WORK[work]}", "app.py": "SHARE = 0\n"})


def check(project, brought_by, share):
    project.restore()
    install(project, *((f"2.{round(100 * share)}", share) if brought_by == "wheel" else ("1", 0)))
    project.environment["unrecorded_share"] = str(share if brought_by == "variable" else 0)
    if brought_by == "commit":
        project.commit({"app.py": f"SHARE = {share}  # Changed.\n"})
    return project.pytest("--llmperf")


def print_rates(rows):
    groups = defaultdict(list)
    for row in rows:
        groups[", ".join(row["case"])].append(row)
    for case, own in sorted(groups.items()):
        verdicts = dict(Counter(row["entry"]["verdict"] for row in own))
        pairs = mean(row["entry"].get("paired", {}).get("pairs", 0) for row in own)
        decode = median(row["entry"]["metrics"]["tokens_per_second"]["change"] for row in own)
        seconds = median(row["seconds"] for row in own)
        print(f"{case}: {verdicts}, {pairs:.1f} pairs, {seconds:.0f} s a check, decode {decode:+.0%}")


def add_arguments(parser):
    parser.add_argument("--work", choices=WORK, default="quick")
    parser.add_argument("--runs", type=int, default=10, help="of each combination")
    for name, choices in {"beside": NEIGHBOURS, "change": SHARES, "by": ("commit", "wheel", "variable")}.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=list(choices)[:2])
    parser.add_argument("--keep", metavar="FOLDER", help="keep the baseline and results.jsonl; a later call adds to it")


def main(asked):
    with opened(asked.keep and f"{asked.keep}/{asked.work}") as project:
        project.load_no_other_plugins()
        project.import_from(project.folder / "site")
        project.environment["PIP_FIND_LINKS"] = str(project.folder / "wheels")
        if not project.is_recorded:
            record(project, asked.work)
        with (project.folder / "results.jsonl").open("a+") as results:
            for _, beside, change, brought_by in product(range(asked.runs), asked.beside, asked.change, asked.by):
                with NEIGHBOURS[beside]():
                    run = check(project, brought_by, SHARES[change])
                case, (entry,) = (f"beside {beside}", change, f"by {brought_by}"), run.entries
                row = {"case": case, "seconds": run.seconds, "entry": entry, "output": run.output}
                print(json.dumps(row), file=results, flush=True)
                print(*case, entry["verdict"], entry["reason"], entry.get("paired"), file=sys.stderr)
            results.seek(0)
            print_rates(map(json.loads, results))
