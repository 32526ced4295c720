"""The openai backend's times beside those that llama-server reports for the same requests.

It needs llama-server on PATH. The exit status is 1 if a median ratio is off by more than 5%.
"""

import tempfile
from pathlib import Path
from statistics import median
from unittest.mock import patch

import smollm2_gguf

from pytest_llmperf.backends import ModelSpec
from pytest_llmperf.backends.engines import openai
from pytest_llmperf.backends.engines.openai.stream import Stream
from pytest_llmperf.measure.model_subject import ModelSubject
from pytest_llmperf.records.workload import Workload
from support import servers

CHAT = [{"role": "user", "content": "Tell me about the sea, and the ships on it. " * 40}]
WORKLOADS = {"completions": {"prompt_tokens": 512}, "chat": {"messages": CHAT}}


def ratios(url, workload, trials):
    """Ours over the server's, which counts the first token's sampling as part of the prompt."""
    engine = openai.load(ModelSpec("m", "openai", options={"base_url": url}))
    subject = ModelSubject("m", engine, Workload.from_keywords(workload | {"new_tokens": 64}))
    reported, read_usage, found = [], Stream._read_usage, []

    def keep_timings(stream, chunk):
        reported.append(chunk.get("timings"))
        read_usage(stream, chunk)

    with patch.object(Stream, "_read_usage", keep_timings):
        for _ in range(trials + 1):
            subject.prepare()
            times, theirs = subject.generate(), reported[-1]
            speed = (len(times) - 1) / (times[-1] - times[0])
            found.append((1e3 * times[0] / theirs["prompt_ms"], speed / theirs["predicted_per_second"]))
    return map(median, zip(*found[1:], strict=True))  # The first trial warms up.


def add_arguments(parser):
    parser.add_argument("--gguf", type=Path, help="by default, SmolLM2 is converted to Q8_0")
    parser.add_argument("--trials", type=int, default=10)


def main(asked):
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        gguf = asked.gguf or smollm2_gguf.write(Path(folder, "smollm2.gguf"), "Q8_0")
        with servers.llama_server(gguf, Path(folder, "log"), "-t", "1") as url:
            for title, workload in WORKLOADS.items():
                first, speed = ratios(url, workload, asked.trials)
                print(f"{title}: first token {first:.3f}, decode speed {speed:.3f} of the server's")
                missed |= max(abs(first - 1), abs(speed - 1)) > 0.05
    return missed
