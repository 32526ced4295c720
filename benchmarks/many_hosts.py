"""A check on this host against `--tx` on three: `python benchmarks/many_hosts.py [TESTS]`, as root.

The hosts are network namespaces of this machine, each with a real sshd, and the measurements sleep. So this shows what
connecting, steering and starting the processes cost, and nothing about real hosts or a real network.
The target is under 45% of the serial time.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import ssh_hosts

TESTS = int(sys.argv[1]) if len(sys.argv) > 1 else 30
# A test takes about 1.5 s: less than most real ones. The tolerance keeps a late wake-up from adding a process.
SUITE = f"""
import time
import pytest

def stream():
    for token in range(12):
        time.sleep(0.01)
        yield token

@pytest.mark.parametrize("number", range({TESTS}))
def test_chat(llmperf, number):
    llmperf.measure(stream, trials=10, warmup=1, tolerance="50%")
"""
VARIABLES = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


def run(folder, path, *flags):
    """Its seconds, and the verdict of each measurement."""
    command = [sys.executable, "-m", "pytest", "--llmperf-json=run.json", *flags]
    variables = os.environ | VARIABLES | {"PATH": path, "LLMPERF_LOCK_DIR": str(folder / "locks")}
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, env=variables, check=True, capture_output=True)
    seconds = time.perf_counter() - start
    return seconds, {each["id"]: each["verdict"] for each in json.loads((folder / "run.json").read_text())["tests"]}


with tempfile.TemporaryDirectory() as scratch, ssh_hosts.started(Path(scratch, "ssh")) as hosts:
    (app := Path(scratch, "app")).mkdir()
    (app / "pytest.ini").write_text("[pytest]\naddopts = -p llmperf -p xdist\n")
    (app / "test_chat.py").write_text(SUITE)
    txs = [hosts.tx(name, shutil.copytree(app, Path(scratch, name)), **VARIABLES) for name in hosts.names]
    run(app, hosts.path, "--llmperf-update", "--llmperf-processes=3", *txs)
    serial_s, serial = run(app, hosts.path, "--llmperf", "--llmperf-strict")
    spread_s, spread = run(app, hosts.path, "--llmperf", "--llmperf-strict", *txs)
print(f"{TESTS} measurements: {serial_s:.1f} s on this host, {spread_s:.1f} s on {len(txs)}")
print(f"share of the serial time: {spread_s / serial_s:.2f}")
print(f"the same verdicts: {serial == spread} ({', '.join(sorted({*serial.values(), *spread.values()}))})")
