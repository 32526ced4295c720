"""False alarms of pytest-benchmark's `median:5%`, and the plugin's verdicts on the same model.

The code never changes. Both gates time a small random Llama in one pytest run. Record on an idle machine.
"""

import os
from collections import Counter

from benchmarks.neighbours import busy_loops
from benchmarks.project import opened

TESTS = """
import torch, transformers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

def build():
    torch.manual_seed(0)
    sizes = dict(num_hidden_layers=4, hidden_size=256, intermediate_size=768, vocab_size=2048)
    config = transformers.LlamaConfig(num_attention_heads=8, num_key_value_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config).to(DEVICE).eval()

def generate(model):
    ids = torch.arange(300, 300 + 128, device=DEVICE)[None]
    return model.generate(ids, attention_mask=ids > 0, min_new_tokens=32, max_new_tokens=32, pad_token_id=0).tolist()

def test_llmperf(llmperf, llmperf_models):
    llmperf.measure(llmperf_models.wrap(build()), prompt_tokens=128, new_tokens=32)

def test_pytest_benchmark(benchmark):
    model = build()
    generate(model)
    assert benchmark(generate, model)
"""


def add_arguments(parser):
    parser.add_argument("--idle", type=int, default=15, metavar="RUNS")
    parser.add_argument("--busy", type=int, default=15, metavar="RUNS", help="beside a busy loop for each core")


def main(asked):
    with opened() as project:
        project.record({"test_gates.py": TESTS}, "--benchmark-save=baseline")
        for title, runs, loops in [("idle", asked.idle, 0), ("busy", asked.busy, len(os.sched_getaffinity(0)))]:
            ours, failures = Counter(), 0
            for _ in range(runs):
                with busy_loops(loops, come_and_go=False):
                    run = project.pytest("--llmperf", "--benchmark-compare", "--benchmark-compare-fail=median:5%")
                assert "Name (time in" in run.output, run.output
                ours.update(run.verdicts)
                failures += "Performance has regressed" in run.output
            print(f"{title}: pytest-benchmark failed {failures} of {runs} runs; llmperf gave {dict(ours)}", flush=True)
