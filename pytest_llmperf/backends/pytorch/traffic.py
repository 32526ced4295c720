"""The bytes that one decoding step of a transformers model must read."""

import re
from typing import Any

from pytest_llmperf.backends.pytorch import memory


def step_bytes(model: Any, config: Any) -> int:
    """All weights but the embeddings, of which one row is read, and the experts that are not chosen."""
    experts = _first(config, "num_local_experts", "num_experts", "n_routed_experts")
    active = (getattr(config, "num_experts_per_tok", None) or experts) / experts if experts else 1
    tables = [module for module in model.modules() if type(module).__name__.endswith("Embedding")]
    routed = [module for name, module in model.named_modules() if re.search(r"(^|\.)experts(\.|$)", name)]
    # A tied output layer reads the whole table, and is counted under its own name.
    read = sum(memory.weight_bytes(module for module in memory.modules_of(model) if module not in tables).values())
    return round(read - (1 - active) * sum(memory.weight_bytes(routed).values()))


def kv_bytes(model: Any, config: Any) -> int | None:
    """The bytes of KV cache for each position of a sequence. `None` with a sliding window, which reads less."""
    layers, heads = _first(config, "num_hidden_layers"), _first(config, "num_attention_heads")
    is_windowed = _first(config, "sliding_window") and getattr(config, "use_sliding_window", True)
    if is_windowed or not (layers and heads):
        return None
    head_width = _first(config, "head_dim") or _first(config, "hidden_size") // heads
    return int(2 * layers * (_first(config, "num_key_value_heads") or heads) * head_width * model.dtype.itemsize)


def _first(config: Any, *names: str) -> int:
    return next((value for name in names if isinstance(value := getattr(config, name, None), int) and value), 0)
