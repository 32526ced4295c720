"""The settings that a transformers model really runs with."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch


def settings(model: Any, of_generation: Callable[[str], Any] | None = None) -> dict[str, str]:
    config = model.config
    found = {
        "dtype": str(model.dtype).removeprefix("torch."),
        "attention": getattr(config, "_attn_implementation", None),
        "kv_cache": of_generation and _kv_cache(model, of_generation),
        "kernel": _quantized_layers(model),
        "threads": torch.get_num_threads(),
        "build": f"torch {torch.__version__}",
    }
    quantization = getattr(config, "quantization_config", None)
    if quantization is not None:
        fields = quantization if isinstance(quantization, dict) else quantization.to_dict()
        method = fields.get("quant_method")
        found["quantization"] = getattr(method, "value", method)
        found["bits"] = fields.get("bits") or next((n for n in (4, 8) if fields.get(f"load_in_{n}bit")), None)
    return {name: str(value) for name, value in found.items() if value is not None}


def _kv_cache(model: Any, of_generation: Callable[[str], Any]) -> str:
    if of_generation("use_cache") is False:
        return "off"
    return f"{of_generation('cache_implementation') or 'dynamic'} on {model.device.type}"


def _quantized_layers(model: Any) -> str | None:
    """Engines choose a kernel by choosing the class of the linear layers."""
    classes = Counter(
        type(module).__name__
        for module in model.modules()
        if hasattr(module, "qweight") or type(module).__module__.startswith("bitsandbytes")
    )
    return ", ".join(name for name, _ in classes.most_common()) or None
