"""How a transformers model is quantized, going by what its layers hold. Its config says only how it was saved."""

from collections import Counter
from typing import Any

import torch

from pytest_llmperf.backends.pytorch import memory
from pytest_llmperf.records.measurement import Finding

_UNPACKED = Finding(
    "weights_unpacked",
    "The checkpoint is quantized, but its weights were unpacked, so it is as large and as slow as the original.",
    "Load it with an engine that has kernels for its format, or use a format that transformers keeps packed.",
)
_FULL_BITS = 16


def settings(model: Any) -> dict[str, str]:
    """`quantization`, `bits` and `kernel`, where it has them."""
    config, layers = _config(model), _quantized_layers(model)
    method = config.get("quant_method")
    found = {
        "quantization": getattr(method, "value", method),
        # GPTQ and AWQ kernels may pad or repack what they hold.
        "bits": config.get("bits") or _bits(layers or (_linear_layers(model) if config else [])),
        "kernel": ", ".join(name for name, _ in Counter(map(_kernel, layers)).most_common()),
    }
    return {name: str(value) for name, value in found.items() if value}


def findings(model: Any) -> list[Finding]:
    """transformers unpacks compressed-tensors in the first forward pass, and FP8 where the device lacks it."""
    return [_UNPACKED] if _config(model) and _linear_layers(model) and not _quantized_layers(model) else []


def _config(model: Any) -> dict[str, Any]:
    config = getattr(model.config, "quantization_config", None) or {}
    return config if isinstance(config, dict) else vars(config)


def _linear_layers(model: Any) -> list[Any]:
    return [each for each in memory.modules_of(model) if isinstance(each, torch.nn.Linear) or hasattr(each, "qweight")]


def _quantized_layers(model: Any) -> list[Any]:
    return [each for each in _linear_layers(model) if hasattr(each, "qweight") or 0 < _held_bits(each) < _FULL_BITS]


def _held_bits(layer: Any) -> float:
    """The bits that the layer stores for each weight, without the scales."""
    largest = max((each.numel() * each.element_size() for each, _ in memory.tensors(layer)), default=0)
    weights = getattr(layer, "in_features", 0) * getattr(layer, "out_features", 0)
    return float(8 * largest / weights) if weights else 0.0


def _bits(layers: list[Any]) -> str:
    return ", ".join(f"{bits}" for bits in sorted({round(_held_bits(each)) for each in layers} - {0}))


def _kernel(layer: Any) -> str:
    """Engines choose a kernel by choosing the class of the layer. torchao chooses that of its weight."""
    weight = getattr(layer, "_parameters", {}).get("weight")
    return type(weight if hasattr(weight, "__tensor_flatten__") else layer).__name__
