"""What `under_load()` reads from a loopback server of known pace, with many streams at once."""

from benchmarks import PACED_SERVER
from benchmarks.project import opened

TEST = """
import sys

def test_streams(llmperf, llmperf_models):
    command = [sys.executable, {server!r}, "--port={{port}}", "--first=0.2", "--gap=0.02"]
    server = llmperf_models.serve(command, model="m")
    result = llmperf.under_load(server, users={users}, prompt_tokens=128, new_tokens=128)
    speeds = sorted(trial.tokens_per_second for trial in result.trials)
    print(f"{{len(speeds)}} streams of 50 tokens/s read as {{speeds[0]:.2f}} to {{speeds[-1]:.2f}}")
    print(f"a first token of 200 ms read as {{1e3 * result.ttft_s:.1f}}")
    print(f"{{{users} / (0.2 + 127 * 0.02):.1f}} requests/s read as {{result.requests_per_second:.1f}}")
"""


def add_arguments(parser):
    parser.add_argument("--users", type=int, default=256)


def main(asked):
    with opened() as project:
        project.write({"test_load.py": TEST.format(server=PACED_SERVER, users=asked.users)})
        print(project.pytest("-qrP", "--llmperf-update", "--llmperf-processes=1").output)
