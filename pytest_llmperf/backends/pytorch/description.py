"""The settings that a transformers model really runs with."""

from collections.abc import Callable
from typing import Any

import torch

from pytest_llmperf.backends.pytorch import quantization


def settings(model: Any, of_generation: Callable[[str], Any] | None = None) -> dict[str, str]:
    config = model.config
    found = {
        "dtype": str(model.dtype).removeprefix("torch."),
        "attention": getattr(config, "_attn_implementation", None),
        "kv_cache": of_generation and _kv_cache(model, of_generation),
        **quantization.settings(model),
        "threads": torch.get_num_threads(),
        "build": f"torch {torch.__version__}",
    }
    return {name: str(value) for name, value in found.items() if value is not None}


def _kv_cache(model: Any, of_generation: Callable[[str], Any]) -> str:
    if of_generation("use_cache") is False:
        return "off"
    return f"{of_generation('cache_implementation') or 'dynamic'} on {model.device.type}"
