"""4-bit EXL3. Any bits are a valid trellis, and decode to weights that are close to normally distributed."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_llmperf.backends.random_models.folder import write_folder
from pytest_llmperf.backends.random_models.shapes import SPREAD, Shape, Weight

_BITS, _TILE, _BLOCK = 4, 16, 128


def write(shape: Shape, folder: Path) -> None:
    config = {"quantization_config": {"quant_method": "exl3", "bits": _BITS}}
    write_folder(shape, folder, dtype="float16", quantize=_quantize, config=config)


def _quantize(weight: Weight) -> dict[str, NDArray[Any]]:
    outputs, inputs = weight.size
    if outputs % _BLOCK:  # The engine's fused attention cannot trim a padded matrix.
        return {"weight": weight.values().astype(np.float16)}
    tiles = inputs // _TILE, outputs // _TILE, _BITS * _TILE
    return {
        "trellis": weight.generator().integers(-(2**15), 2**15, tiles, np.int16),
        # The scales of the inputs and of the outputs.
        "suh": np.full(inputs, SPREAD / 4, np.float16),
        "svh": np.ones(outputs, np.float16),
    }
