"""`under_load()` beside guidellm and aiperf, on one llama-server, and how long each takes.

    python benchmarks/load_agreement.py GUIDELLM AIPERF GGUF [--requests N]

It needs llama-server on PATH, and the GGUF from examples/smollm2_gguf.py. The exit status is 1 if neither tool agrees
with us, or if our verdict takes longer than a run of one of them.

The clients run one after another, so a host that drifts parts them too. A witness times the same requests as each
client does, and so tells the client's share of a difference from the server's.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("tests", "examples")]

import numpy as np
import witness
from smollm2_gguf import REPOSITORY

from pytest_llmperf.records.formulas import answer_length
from pytest_llmperf.records.metrics import value
from pytest_llmperf.store import input_file
from support import servers

USERS, PROMPT_TOKENS, NEW_TOKENS = 4, 16, 8
# We put these before each prompt.
TAG_TOKENS = 4
TARGETS = {"requests_per_second": 0.05, "ttft_s": 0.05, "ttft_p95_s": 0.10, "latency_p95_s": 0.10}
# One core is left to the client. With no cache, it does not matter how each tool's prompts start.
SERVER = ("-np", str(USERS), "-t", "1", "--no-cache-prompt", "--cache-ram", "0")
TEST = """
def test_load(llmperf, llmperf_models):
    server = llmperf_models.load("m", backend="openai", options={{"base_url": {url!r}}})
    llmperf.under_load(server, users={}, prompt_tokens={}, new_tokens={}, requests={requests})
"""


def ours(flag):
    return [sys.executable, "-m", "pytest", *flag.split(), "--llmperf-json=run.json"], "run.json"


def guidellm(program, url, requests):
    flags = f"""run --backend kind=openai_http,target={url},model=m,request_format=/v1/completions
        --profile kind=concurrent,streams={USERS} --constraint kind=max_requests,count={requests}
        --tokenizer kind=huggingface_auto,model={REPOSITORY} --output kind=json,path=guidellm.json
        --data kind=synthetic_text,prompt_tokens={PROMPT_TOKENS},output_tokens={NEW_TOKENS} --disable-console"""
    return [program, *flags.split()], "guidellm.json"


def aiperf(program, url, requests):
    flags = f"""profile -m m --url {url} --endpoint-type completions --streaming --tokenizer {REPOSITORY}
        --concurrency {USERS} --request-count {requests} --isl {PROMPT_TOKENS} --osl {NEW_TOKENS}
        --extra-inputs ignore_eos:true --extra-inputs temperature:0 --use-server-token-count
        --no-gpu-telemetry --no-server-metrics --ui-type none --artifact-dir aiperf"""
    return [program, *flags.split()], "aiperf"


def witnessed(run):
    firsts, latencies = ([getattr(each, end) - each.start_s for each in run] for end in ("first_s", "end_s"))
    figures = USERS / np.mean(latencies), np.median(firsts), np.percentile(firsts, 95), np.percentile(latencies, 95)
    return dict(zip(TARGETS, figures, strict=True))


def measure(folder, seen, requests, title, command, output):
    """The figures, those over the witness's, and the wall time. A tool's figures are those of its own summary."""
    seen.clear()
    start_s = time.monotonic()
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    seconds = time.monotonic() - start_s
    if not (folder / output).exists():
        sys.exit(f"{title} wrote no result:\n{ended.stdout}{ended.stderr}")
    (measurement,) = input_file.read(folder / output).measurements
    processes, ratios = measurement.processes, []
    print(
        f"{title}: {seconds:.0f} s for {len(processes)} x {requests} requests of {processes[0].prompt_tokens} + "
        f"{answer_length(processes):g} tokens, {value('error_rate', measurement):.0%} failed"
    )
    for process, run in zip(processes, witness.runs(seen, requests // 2), strict=True):
        ramp = USERS if len(run) > requests else 0
        own, theirs = {name: getattr(process.under_load, name) for name in TARGETS}, witnessed(run[ramp:][:requests])
        ratios.append({name: own[name] / theirs[name] for name in TARGETS})
        print("  " + ", ".join(f"{name} {own[name]:.3f} ({ratios[-1][name] - 1:+.1%})" for name in own), flush=True)
    figures = {name: value(name, measurement) for name in TARGETS}
    return figures, {name: np.median([each[name] for each in ratios]) for name in TARGETS}, seconds


def agrees(title, figures, theirs):
    offs = {name: figures[name] / theirs[name] - 1 for name in TARGETS}
    print(f"  {title}: " + ", ".join(f"{name} {off:+.1%}" for name, off in offs.items()))
    return all(abs(offs[name]) <= target for name, target in TARGETS.items())


def main(arguments, folder):
    requests = arguments.requests
    with (
        servers.llama_server(arguments.gguf, folder / "log", *SERVER) as address,
        witness.relay(urlsplit(address).port) as (port, seen),
    ):
        url, run = f"http://127.0.0.1:{port}", partial(measure, folder, seen, requests)
        test = TEST.format(USERS, PROMPT_TOKENS - TAG_TOKENS, NEW_TOKENS, url=f"{url}/v1", requests=requests)
        (folder / "test_load.py").write_text(test)
        (folder / "pytest.ini").touch()
        print("In brackets: against the witness, for the same requests.")
        run("our baseline", *ours("--llmperf-update --llmperf-processes=3"))
        # Ours runs between the two, since a shared host drifts.
        tools = {"guidellm": run("guidellm", *guidellm(arguments.guidellm.absolute(), url, requests))}
        figures, ratios, seconds = run("our check", *ours("--llmperf"))
        tools["aiperf"] = run("aiperf", *aiperf(arguments.aiperf.absolute(), url, requests))
    (entry,) = json.loads((folder / "run.json").read_text())["tests"]
    print(f"our verdict: {entry['verdict']} ({entry['reason']})")
    agreed = False
    for tool, (their_figures, their_ratios, their_s) in tools.items():
        print(f"ours against {tool}: {seconds:.0f} s against {their_s:.0f} s")
        agreed |= agrees("as measured", figures, their_figures)
        agrees("each over the witness's", ratios, their_ratios)
    return not agreed or any(seconds > their_s for *_, their_s in tools.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("guidellm", "aiperf", "gguf"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--requests", type=int, default=60)
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(parser.parse_args(), Path(name)))
