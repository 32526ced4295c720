"""The client at its limits, against a server of known pace: `python benchmarks/load_limits.py`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

PACED = Path(__file__).parents[1] / "tests" / "support" / "paced_server.py"
TEST = f"""
import resource, sys

def serve(models, *flags):
    return models.serve([sys.executable, {str(PACED)!r}, "--port", "{{port}}", *flags], model="m")

def test_256_streams(llmperf, llmperf_models):
    server = serve(llmperf_models, "--first", "0.2", "--gap", "0.02")
    result = llmperf.under_load(server, users=256, prompt_tokens=128, new_tokens=128)
    speeds = sorted(trial.tokens_per_second for trial in result.trials)
    print(f"{{len(speeds)}} streams of 50 tokens/s read as {{speeds[0]:.2f}} to {{speeds[-1]:.2f}}")
    print(f"a first token of 200 ms as {{1e3 * result.ttft_s:.1f}}")
    print(f"{{256 / 2.74:.1f}} requests/s as {{result.requests_per_second:.1f}}")

def test_100000_requests(llmperf, llmperf_models):
    server = serve(llmperf_models, "--first", "0.1", "--gap", "0.01")
    result = llmperf.under_load(server, users=128, requests=100_000, prompt_tokens=16, new_tokens=4)
    result.assert_latency(max_s=9, percentile=99.9)
    print(f"{{len(result.trials):,}} requests: {{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f}} MB")
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        Path(name, "test_limits.py").write_text(TEST)
        flags = ["-qrP", "--llmperf-update", "--llmperf-processes=1", *sys.argv[1:]]
        subprocess.run([sys.executable, "-m", "pytest", *flags], cwd=name, check=True)
        for path in Path(name).glob("baselines/*/test_*.json"):
            print(
                json.loads(path.read_text())["id"],
                f"has a baseline of {path.stat().st_size / 1e3:.1f} kB for one process",
            )
