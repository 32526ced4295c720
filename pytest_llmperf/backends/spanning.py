"""Whether a model stays on the first GPU. In doubt the answer is no, which costs time but gives no wrong number."""

import re
from collections.abc import Mapping
from typing import Any

from pytest_llmperf.records.model_spec import ModelSpec

FIRST_GPU = ("cuda", "cuda:0")
# Left to itself llama.cpp splits a model over every GPU, and nothing is known of another package's backend.
_FIRST_GPU_BY_DEFAULT = ("transformers", "autoawq", "auto-gptq", "gptqmodel", "exllamav2", "exllamav3")
_PLACEMENT = re.compile(r"device|max_memory|split|main_gpu|parallel|^tp_|tensor_p|rpc_servers")


def keeps_to_first_gpu(spec: ModelSpec) -> bool:
    """For a spec whose backend has been chosen."""
    known = spec.device is not None or spec.backend in _FIRST_GPU_BY_DEFAULT
    return known and not is_placed_elsewhere(spec.device, spec.options)


def is_placed_elsewhere(device: object, options: Mapping[str, Any]) -> bool:
    """Whether these keywords of `load()` name the CPU or another GPU, or let the engine choose."""
    placements = [value for name, value in options.items() if _PLACEMENT.search(str(name))]
    pinned = ("None", *FIRST_GPU)
    return str(device) not in pinned or any(_only_value(each) not in (*pinned, "0") for each in placements)


def _only_value(placement: object) -> str:
    """`device_map={"": 0}` puts the whole model in one place."""
    return str(placement[""] if isinstance(placement, Mapping) and set(placement) == {""} else placement)
