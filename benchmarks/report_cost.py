"""Time of `llmperf report --html` on 500 measurements, and of Chromium on the page: `python benchmarks/report_cost.py`.

Each has 3 processes of 8 trials of 64 tokens, and every tenth has regressed.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from pytest_llmperf.store import run_file

TESTS = Path(__file__).parents[1] / "tests"
sys.path += [str(TESTS), str(TESTS / "report")]

import browser  # noqa: E402
import sample_runs  # noqa: E402

MEASUREMENTS = 500

with tempfile.TemporaryDirectory() as folder:
    run, page = Path(folder, "run.json"), Path(folder, "report.html")
    slow, usual = sample_runs.outcome(tokens=64, first_us=150_000), sample_runs.outcome(tokens=64)
    outcomes = []
    for number in range(MEASUREMENTS):
        outcome, test_id = usual if number % 10 else slow, f"test_app.py::test_chat[{number}]"
        outcomes.append(replace(outcome, id=test_id, measurement=replace(outcome.measurement, id=test_id)))
    run_file.write(run, sample_runs.run(*outcomes))
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "pytest_llmperf", "report", run, f"--html={page}"], cwd=folder, check=True)
    print(f"{MEASUREMENTS} measurements: {time.perf_counter() - start:.1f} s, {page.stat().st_size / 1e6:.1f} MB")
    if shutil.which("chromium"):
        with browser.chromium(Path(folder, "profile")) as chromium:
            chromium.call("Page.captureScreenshot")  # Waits until it has started.
            start = time.perf_counter()
            chromium.open(page)
            chromium.call("Page.captureScreenshot")
            print(f"Chromium loads and draws it in {time.perf_counter() - start:.1f} s")
