"""4-bit AWQ in the GEMM layout: eight outputs packed into each int32."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_llmperf.backends.random_models.folder import write_folder
from pytest_llmperf.backends.random_models.shapes import SPREAD, Shape, Weight

_GROUP = 128


def write(shape: Shape, folder: Path) -> None:
    config = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": _GROUP, "zero_point": True}
    if shape.experts:
        config["modules_to_not_convert"] = ["gate"]
    write_folder(shape, folder, dtype="float16", quantize=_quantize, config={"quantization_config": config})


def _quantize(weight: Weight) -> dict[str, NDArray[Any]]:
    outputs, inputs = weight.size
    random, groups = weight.generator(), inputs // _GROUP
    # Levels run from 0 to 15. Zero points of 7 and 8 at random leave the weights without a common bias.
    sevens = np.full((groups, outputs // 8), 0x77777777, np.uint32)
    zeros = sevens + (random.integers(0, 2**32, sevens.shape, np.uint32) & np.uint32(0x11111111))
    return {
        "qweight": random.integers(0, 2**32, (inputs, outputs // 8), np.uint32).view(np.int32),
        "qzeros": zeros.view(np.int32),
        "scales": np.full((groups, outputs), SPREAD / 16, np.float16),
    }
