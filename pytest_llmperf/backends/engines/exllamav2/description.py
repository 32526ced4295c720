"""What an exllamav2 generator has in use: its kernels, its cache and its memory."""

from collections import Counter
from typing import Any

import exllamav2
import torch
from exllamav2 import attn

from pytest_llmperf.records.measurement import Finding, Setup

_NO_FLASH_ATTN = Finding(
    "no_flash_attn",
    "exllamav2 runs without flash-attn, so attention is slow and large on long prompts, and the cache is not paged.",
    "Install flash-attn, built for this torch and CUDA.",
)


def setup(generator: Any, warned: tuple[str, ...]) -> Setup:
    model, cache, attention = generator.model, generator.cache, _attention(generator)
    if attention == "sdpa" and exllamav2.__version__ == "0.3.2":
        warned += ("In exllamav2 0.3.2, SDPA applies no causal mask and the output is wrong. Set no_sdpa=True.",)
    cache_places = sorted({str(tensor.device) for tensor in _cache_tensors(cache)})
    settings = {
        **_quantization(model),
        "dtype": "float16",
        "attention": attention,
        "kv_cache": f"{type(cache).__name__} on {' and '.join(cache_places)}",
        "cuda_graphs": "yes" if uses_graphs(model.config) else "no",
        "threads": str(torch.get_num_threads()),
        "build": f"torch {torch.__version__}",
    }
    weights = _weight_bytes(model)
    return Setup(
        "exllamav2",
        settings,
        weights,
        warned,
        # exllamav2 does not report which experts a token uses, so the bytes read in a step are unknown.
        step_bytes=None if (model.config.num_experts or 1) > 1 else sum(weights.values()),
        kv_bytes=None
        if getattr(model.config, "sliding_window", 0)
        else _cache_bytes(cache) // (cache.max_seq_len * cache.batch_size),
        findings=() if attention.startswith("flash-attn") else (_NO_FLASH_ATTN,),
    )


def uses_graphs(config: Any) -> bool:
    return not getattr(config, "no_graphs", True)


def held_bytes(generator: Any) -> int:
    """The cache and the scratch space are set aside at load, through torch like everything else."""
    model = generator.model
    contexts = model.device_context if hasattr(model, "device_context") else model.device_tensors
    scratch: int = sum(each.scratch_bytes for each in contexts if each)
    return sum(_weight_bytes(model).values()) + _cache_bytes(generator.cache) + scratch


def _cache_tensors(cache: Any) -> list[Any]:
    if hasattr(cache, "all_tensors"):
        return list(cache.all_tensors())
    parts = ("key_states", "value_states", "key_scales", "value_scales")
    return [tensor for part in parts for tensor in getattr(cache, part, None) or ()]


def _cache_bytes(cache: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in _cache_tensors(cache))


def _weight_bytes(model: Any) -> dict[str, int]:
    """The engine always keeps the input embeddings on the CPU, so they are not counted as offloaded."""
    places: Counter[str] = Counter()
    for module in model.modules:
        if module.device() != "cpu":
            places[module.device()] += module.weight_footprint()
    return dict(places)


def _attention(generator: Any) -> str:
    config, has = generator.model.config, vars(attn).get
    if has("has_flash_attn") and not config.no_flash_attn:
        return "flash-attn, paged" if getattr(generator, "paged", False) else "flash-attn"
    if has("has_xformers") and not config.no_xformers:
        return "xformers"
    is_sdpa = has("has_lower_right_sdpa") and not config.no_sdpa and not getattr(config, "attn_logit_softcapping", 0)
    return "sdpa" if is_sdpa else "eager"


def _quantization(model: Any) -> dict[str, str]:
    """EXL2 mixes widths within a matrix, so the bits are an average."""
    layers = [module for module in model.modules_dict.values() if isinstance(getattr(module, "q_tensors", None), dict)]
    if not layers:
        return {"kernel": "torch"}
    name, packed = ("exl2", "q_weight") if "q_weight" in layers[0].q_tensors else ("gptq", "qweight")
    stored = sum(32 * layer.q_tensors[packed].numel() for layer in layers)
    weights = sum(layer.in_features * layer.out_features for layer in layers)
    return {"quantization": name, "bits": f"{stored / weights:.3g}", "kernel": f"exllamav2_ext ({name})"}
