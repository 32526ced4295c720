"""Does our tokens_per_second agree with each engine's own measurement of the same work?

    python benchmarks/engine_agreement.py llama-cpp --device=cpu --threads=1 --llama-bench=llama-bench
    python benchmarks/engine_agreement.py exllamav2 --device=cuda

Each round measures through the plugin's trial loop, and then lets the engine generate without us and report on
itself. A round's ratio is ours over theirs. The exit status is 1 if a median ratio is off by more than 5%.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import islice
from statistics import median

from pytest_llmperf.backends import Engine, ModelSpec
from pytest_llmperf.backends.pool import Pool
from pytest_llmperf.measure.deadline import Deadline
from pytest_llmperf.measure.kinds.stream import StreamKind
from pytest_llmperf.measure.model_subject import ModelSubject, varied_prompts
from pytest_llmperf.measure.trials import TrialPlan
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.workload import Workload

AGREEMENT = 0.05


def ours(engine: Engine, work: argparse.Namespace, warmup: int | None) -> float:
    workload = Workload.from_keywords({"prompt_tokens": work.prompt_tokens, "new_tokens": work.new_tokens})
    kind = StreamKind(ModelSubject(work.model, engine, workload), TrialPlan(Deadline(None), warmup))
    kind.begin()
    kind.warm_up()
    return METRICS["tokens_per_second"].value([kind.process([kind.turn(None) for _ in range(work.trials)])])


def prompt(engine: Engine, work: argparse.Namespace) -> list[int]:
    return varied_prompts([work.prompt_tokens], engine.vocabulary_size)[0]


def llama_cpp_counters(engine: Engine, work: argparse.Namespace) -> float:
    """They time the forward passes alone, without sampling or Python."""
    import llama_cpp

    llama = engine.model
    llama.reset()
    llama_cpp.llama_perf_context_reset(llama.ctx)
    list(islice(llama.generate(prompt(engine, work), temp=0.0), work.new_tokens))
    counters = llama_cpp.llama_perf_context(llama.ctx)
    return counters.n_eval / counters.t_eval_ms * 1e3


def llama_cpp_bare_loop(engine: Engine, work: argparse.Namespace) -> float:
    """No counter of the engine's, but it tells our overhead from that of llama-cpp-python's own loop."""
    engine.model.reset()
    times = [
        time.perf_counter() for _ in islice(engine.model.generate(prompt(engine, work), temp=0.0), work.new_tokens)
    ]
    return (len(times) - 1) / (times[-1] - times[0])


def llama_bench(engine: Engine, work: argparse.Namespace) -> float:
    """Forward passes at the same depth. It compares like with like only if built as llama-cpp-python's library was."""
    settings = engine.describe().settings
    flags = {
        "--model": engine.model.model_path,
        "--n-prompt": 0,
        "--n-depth": work.prompt_tokens,
        "--n-gen": work.new_tokens - 1,
        "--threads": settings["threads"],
        "--n-gpu-layers": settings["gpu_layers"].split()[0],
        "--flash-attn": int(settings["attention"] == "flash"),
        "--repetitions": work.trials,
        "--output": "json",
    }
    command = [work.llama_bench, *(str(part) for flag in flags.items() for part in flag)]
    return median(json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["samples_ts"])


def exllamav2_statistics(engine: Engine, work: argparse.Namespace) -> float:
    """Its time_generate covers the first token's forward pass too, so it is set against every new token."""
    import torch
    from exllamav2.generator import ExLlamaV2DynamicJob, ExLlamaV2Sampler

    generator, ids = engine.model, torch.tensor([prompt(engine, work)])
    generator.reset_page_table()
    generator.enqueue(ExLlamaV2DynamicJob(ids, work.new_tokens, gen_settings=ExLlamaV2Sampler.Settings.greedy()))
    while generator.num_remaining_jobs():
        results = generator.iterate()
    return results[-1]["new_tokens"] / results[-1]["time_generate"]


def other_timers(engine: Engine, work: argparse.Namespace) -> dict[str, Callable[[], float]]:
    def median_of_trials(measure: Callable[[Engine, argparse.Namespace], float]) -> Callable[[], float]:
        return lambda: median(measure(engine, work) for _ in range(work.trials))

    if work.backend == "exllamav2":
        return {"exllamav2's statistics": median_of_trials(exllamav2_statistics)}
    found = {
        "llama.cpp's counters": median_of_trials(llama_cpp_counters),
        "a bare loop": median_of_trials(llama_cpp_bare_loop),
    }
    if work.llama_bench:
        found["llama-bench"] = lambda: llama_bench(engine, work)
    return found


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("backend", choices=("llama-cpp", "exllamav2"))
    parser.add_argument("--model", default="random:llama-1b")
    parser.add_argument("--device")
    parser.add_argument("--threads", type=int, help="for llama-cpp")
    parser.add_argument("--llama-bench", metavar="PROGRAM", help="also compare with this llama-bench")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--trials", type=int, default=3, help="in each round, on each side")
    return parser.parse_args()


def main() -> int:
    work = parse_arguments()
    options = dict.fromkeys(("n_threads", "n_threads_batch"), work.threads) if work.threads else {}
    pool = Pool(print)
    spec = ModelSpec(work.model, work.backend, work.device, options=options)
    engine = pool.engine(pool.load(spec, work.prompt_tokens + work.new_tokens))
    print(engine.describe().settings)
    others = other_timers(engine, work)
    ratios: dict[str, list[float]] = {name: [] for name in others}
    for number in range(work.rounds):
        our_speed = ours(engine, work, warmup=0 if number else None)
        speeds = {name: measure() for name, measure in others.items()}
        print(f"ours {our_speed:.2f} tokens/s", *(f"{name} {speed:.2f}" for name, speed in speeds.items()), sep=", ")
        for name, speed in speeds.items():
            ratios[name].append(our_speed / speed)
    for name, each in ratios.items():
        print(f"ours / {name}: {median(each):.3f} (rounds from {min(each):.3f} to {max(each):.3f})")
    return int(any(abs(median(each) - 1) > AGREEMENT for each in ratios.values()))


if __name__ == "__main__":
    sys.exit(main())
