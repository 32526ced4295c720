"""Setups that are known to waste time. They need no baseline. A backend adds those that only it can see."""

from collections.abc import Iterator
from statistics import median

from pytest_llmperf.records.formulas import new_length_penalties
from pytest_llmperf.records.measurement import Finding, Measurement, Setup
from pytest_llmperf.records.metrics import value
from pytest_llmperf.records.units import figure
from pytest_llmperf.records.verdicts import SpeedLimit
from pytest_llmperf.records.work import MATH_FALLBACK

HOST_BOUND = "host_bound"
# Planning costs two to four times a token's time. Noise on a crowded host stays under this.
_PLANNING = 1.5


def of(measurement: Measurement, limit: SpeedLimit | None) -> tuple[Finding, ...]:
    """Roughly the costliest first."""
    setup = measurement.setup
    if setup is None or not measurement.processes:
        return ()
    return *_placement(measurement, setup), *setup.findings, *_settings(measurement, setup), *_work(measurement, limit)


def _placement(measurement: Measurement, setup: Setup) -> Iterator[Finding]:
    total = sum(setup.weight_bytes.values())
    elsewhere = {place: setup.weight_bytes[place] for place in ("cpu", "disk") if place in setup.weight_bytes}
    if elsewhere and (setup.gpu_share or "disk" in elsewhere):
        shares = " and ".join(f"{size / total:.0%} on {place}" for place, size in elsewhere.items())
        yield Finding(
            "offloaded",
            f"Some weights are offloaded: {shares}.",
            "Raise or drop max_memory or n_gpu_layers, free the GPU's memory, or use a smaller quantization.",
        )
    elif elsewhere and measurement.machine and measurement.machine.gpu and measurement.declared.get("device") != "cpu":
        yield Finding(
            "gpu_unused",
            f"The model runs on the CPU, although this machine has a GPU ({measurement.machine.gpu}).",
            "Install a CUDA build of the engine and put the model there, or declare device='cpu'.",
        )


def _settings(measurement: Measurement, setup: Setup) -> Iterator[Finding]:
    if setup.settings.get("kv_cache") == "off" and "use_cache" not in measurement.declared.get("generate", ()):
        yield Finding(
            "kv_cache_off",
            "The KV cache is off, so each token computes the whole sequence again.",
            "Set use_cache to true in the checkpoint's config.json and generation_config.json.",
        )
    asked = str(measurement.declared.get("options", ""))
    if setup.gpu_share and setup.settings.get("dtype") == "float32" and "float32" not in asked:
        yield Finding(
            "float32",
            "The model runs on the GPU in float32, which nothing asked for. That doubles the bytes to read.",
            "Load it with dtype='bfloat16' or 'float16'.",
        )
    health = measurement.processes[-1].health
    if health and health.threads and health.cores and health.threads > health.cores and not setup.gpu_share:
        yield Finding(
            "too_many_threads",
            f"{health.threads} threads share {health.cores} usable cores.",
            f"Set OMP_NUM_THREADS={health.cores}, or the engine's own n_threads.",
        )


def _work(measurement: Measurement, limit: SpeedLimit | None) -> Iterator[Finding]:
    attention = (measurement.work.attention if measurement.work else None) or ""
    if MATH_FALLBACK in attention:
        yield Finding(
            "math_attention",
            "Attention runs on torch's math fallback, whose time and memory grow with the square of the prompt.",
            "Use bfloat16 or float16, which the fused kernels support, or install flash-attn.",
        )
    ratios = new_length_penalties(measurement.processes)
    if ratios and sorted(ratios)[len(ratios) // 4] > _PLANNING:
        speed = figure("unseen_tokens_per_second", value("unseen_tokens_per_second", measurement))
        yield Finding(
            "plans_each_length",
            f"A token takes {median(ratios):.1f} times as long at a sequence length that the process has not met "
            f"({speed}). Real prompts differ in length, so that is the speed that users get.",
            "Call torch.backends.cuda.enable_cudnn_sdp(False): cuDNN attention makes a plan for each length."
            if "cuDNN" in attention
            else "Something compiles or tunes for each shape. Use a static cache, or dynamic shapes.",
        )
    if limit and limit.bound == "host" and limit.gpu_busy is not None:
        yield Finding(
            HOST_BOUND,
            f"The GPU works for {limit.gpu_busy:.0%} of each token's time, and waits for Python in the rest.",
            "Use larger batches, a static cache with torch.compile, or an engine with a native loop such as llama.cpp.",
        )
