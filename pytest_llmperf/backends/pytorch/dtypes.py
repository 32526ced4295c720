"""A dtype by its name, which not every engine or release takes."""

from typing import Any

import torch


def resolve(dtype: Any) -> Any:
    """From "float16" to `torch.float16`. Anything else, such as "auto", is the engine's to read."""
    return getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
