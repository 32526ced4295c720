"""Live error rates of the gate, beside pytest-benchmark with `median:5%` in the same pytest run.

    python benchmarks/live/false_alarms.py FOLDER unchanged=15 busy=15 25=20 50=20

Each argument is a scenario with its number of runs: unchanged code, the same beside a busy loop on every core, or a
real slowdown of so many percent. Scenarios take turns. FOLDER keeps the baselines and the results, so a later call
adds to them. Record on an idle machine.
"""

import json
import os
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from statistics import mean

from neighbours import busy_loops

HERE = Path(__file__).parent.resolve()


def run_pytest(folder, *flags, extra_steps=0):
    (folder / "run.json").unlink(missing_ok=True)
    paths = [f"--llmperf-baselines={folder}/baselines", f"--llmperf-json={folder}/run.json"]
    command = [sys.executable, "-m", "pytest", "gates.py", f"--benchmark-storage={folder}/benchmarks", *paths, *flags]
    environment = os.environ | {"EXTRA_STEPS": str(extra_steps)}
    done = subprocess.run(command, cwd=HERE, env=environment, capture_output=True, text=True)
    output = done.stdout + done.stderr
    if not (folder / "run.json").exists() or "Name (time in" not in output:
        sys.exit(output)
    return json.loads((folder / "run.json").read_text())["tests"][0], output


def calibrated_steps(folder, percent):
    path = folder / f"steps-{percent}.json"
    if not path.exists():
        script = f"import json, work; print(json.dumps(work.steps_for({percent / 100})))"
        path.write_bytes(subprocess.check_output([sys.executable, "-c", script], cwd=HERE))
    return json.loads(path.read_text())


def check(folder, scenario):
    steps = calibrated_steps(folder, int(scenario))[0] if scenario.isdigit() else 0
    with busy_loops() if scenario == "busy" else nullcontext():
        flags = ["--llmperf", "--benchmark-compare", "--benchmark-compare-fail=median:5%"]
        entry, output = run_pytest(folder, *flags, extra_steps=steps)
    return {"scenario": scenario, "entry": entry, "peer_red": "Performance has regressed" in output}


def print_rates(folder, rows):
    print("| Scenario | Runs | llmperf: red | inconclusive | green | processes | pytest-benchmark: red |")
    print("|---" * 7 + "|")
    for scenario in dict.fromkeys(row["scenario"] for row in rows):
        own = [row for row in rows if row["scenario"] == scenario]
        count = Counter(row["entry"]["verdict"] for row in own)
        title = f"{calibrated_steps(folder, int(scenario))[1]:.0%} slower" if scenario.isdigit() else scenario
        processes = mean(len(row["entry"]["measurement"]["processes"]) for row in own)
        cells = [title, len(own), count["regressed"], count["inconclusive"], count["pass"] + count["improved"]]
        print("| " + " | ".join(map(str, [*cells, f"{processes:.1f}", sum(row["peer_red"] for row in own)])) + " |")


def main(folder, *scenarios):
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "baselines").exists():
        run_pytest(folder, "--llmperf-update", "--benchmark-save=baseline")
    runs = {name: int(count) for name, count in (scenario.split("=") for scenario in scenarios)}
    with (folder / "results.jsonl").open("a+") as results:
        for turn in range(max(runs.values(), default=0)):
            for scenario in (name for name, count in runs.items() if turn < count):
                row = check(folder, scenario)
                print(json.dumps(row), file=results, flush=True)
                print(scenario, row["entry"]["verdict"], row["entry"]["reason"], row["peer_red"], file=sys.stderr)
        results.seek(0)
        print_rates(folder, [json.loads(line) for line in results])


if __name__ == "__main__":
    main(*sys.argv[1:])
