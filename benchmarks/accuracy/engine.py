"""Our decode speed beside the engine's own measurement of the same work.

Each round measures through the plugin's trial loop, and then lets the engine generate without us and report on itself.
A round's ratio is ours over theirs. The exit status is 1 if no median ratio is within 3%.
"""

import json
import subprocess
import time
from functools import partial
from itertools import islice
from statistics import median

from benchmarks.models import Model


def llama_cpp_counters(model):
    """They time the forward passes alone, without sampling or Python."""
    import llama_cpp

    llama = model.engine.model
    llama.reset()
    llama_cpp.llama_perf_context_reset(llama.ctx)
    list(islice(llama.generate(model.prompt, temp=0.0), model.new_tokens))
    counters = llama_cpp.llama_perf_context(llama.ctx)
    return counters.n_eval / counters.t_eval_ms * 1e3


def llama_cpp_bare_loop(model):
    """No counter of the engine's, but it tells our overhead from that of llama-cpp-python's own loop."""
    llama = model.engine.model
    llama.reset()
    times = [time.perf_counter() for _ in islice(llama.generate(model.prompt, temp=0.0), model.new_tokens)]
    return (len(times) - 1) / (times[-1] - times[0])


def llama_bench(program, model, trials):
    """Forward passes at the same depth. It compares like with like only if built as llama-cpp-python's library was."""
    settings = model.engine.describe().settings
    flags = {
        "--model": model.engine.model.model_path,
        "--n-prompt": 0,
        "--n-depth": len(model.prompt),
        "--n-gen": model.new_tokens - 1,
        "--threads": settings["threads"],
        "--n-gpu-layers": settings["gpu_layers"].split()[0],
        "--flash-attn": int(settings["attention"] == "flash"),
        "--repetitions": trials,
        "--output": "json",
    }
    command = [program, *(str(part) for flag in flags.items() for part in flag)]
    return median(json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["samples_ts"])


def exllamav2_statistics(model):
    """Its time_generate covers the first token's forward pass too, so it is set against every new token."""
    import torch
    from exllamav2.generator import ExLlamaV2DynamicJob, ExLlamaV2Sampler

    generator, ids = model.engine.model, torch.tensor([model.prompt])
    generator.reset_page_table()
    generator.enqueue(ExLlamaV2DynamicJob(ids, model.new_tokens, gen_settings=ExLlamaV2Sampler.Settings.greedy()))
    while generator.num_remaining_jobs():
        results = generator.iterate()
    return results[-1]["new_tokens"] / results[-1]["time_generate"]


def exllamav3_bare_loop(model):
    import torch
    from exllamav3 import ArgmaxSampler, Job

    generator, times = model.engine.model, []
    generator.pagetable.reset_page_table()
    generator.enqueue(job := Job(torch.tensor([model.prompt]), model.new_tokens, sampler=ArgmaxSampler()))
    while generator.num_remaining_jobs():
        generator.iterate()
        times += [time.perf_counter()] * (job.new_tokens - len(times))
    return (len(times) - 1) / (times[-1] - times[0])


TIMERS = {
    "llama-cpp": {"llama.cpp's counters": llama_cpp_counters, "a bare loop": llama_cpp_bare_loop},
    "exllamav2": {"exllamav2's statistics": exllamav2_statistics},
    "exllamav3": {"a bare loop": exllamav3_bare_loop},
}


def median_of_trials(timer, model, trials):
    return median(timer(model) for _ in range(trials))


def add_arguments(parser):
    parser.add_argument("backend", choices=TIMERS, help="for the others, see `accuracy stopwatch`")
    parser.add_argument("--model", default="random:llama-1b")
    parser.add_argument("--device")
    parser.add_argument("--threads", type=int, help="for llama-cpp")
    parser.add_argument("--llama-bench", metavar="PROGRAM", help="also compare with this llama-bench")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--trials", type=int, default=1, help="in each round, on each side")


def main(asked):
    options = dict.fromkeys(("n_threads", "n_threads_batch"), asked.threads) if asked.threads else {}
    model = Model(asked.model, asked.prompt_tokens, asked.new_tokens, asked.backend, asked.device, options)
    print(model.engine.describe().settings)
    others = {name: partial(median_of_trials, timer) for name, timer in TIMERS[asked.backend].items()}
    if asked.llama_bench:
        others["llama-bench"] = partial(llama_bench, asked.llama_bench)
    ratios = {name: [] for name in others}
    for _ in range(asked.rounds):
        _, ours = model.measure(asked.trials)
        speeds = {name: measure(model, asked.trials) for name, measure in others.items()}
        print(f"ours {ours:.2f} tokens/s", *(f"{name} {speed:.2f}" for name, speed in speeds.items()), sep=", ")
        for name, speed in speeds.items():
            ratios[name].append(ours / speed)
    for name, each in ratios.items():
        print(f"ours / {name}: {median(each):.3f} (rounds from {min(each):.3f} to {max(each):.3f})")
    return all(abs(median(each) - 1) > 0.03 for each in ratios.values())
