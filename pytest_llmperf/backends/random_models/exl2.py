"""4-bit EXL2, with the same weights as the GPTQ checkpoint."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_llmperf.backends.random_models.folder import write_folder
from pytest_llmperf.backends.random_models.shapes import SPREAD, Shape, Weight

_GROUP = 128


def write(shape: Shape, folder: Path) -> None:
    # Old releases of exllamav2 insist on an initializer_range.
    config = {"quantization_config": {"quant_method": "exl2", "bits": 4}, "initializer_range": 0.02}
    write_folder(shape, folder, dtype="float16", quantize=_quantize, config=config)


def _quantize(weight: Weight) -> dict[str, NDArray[Any]]:
    outputs, inputs = weight.size
    groups = inputs // _GROUP
    return {
        "q_weight": weight.levels().view(np.int32).reshape(inputs // 8, outputs),
        "q_invperm": np.arange(inputs, dtype=np.int32),
        # Each scale is four bits, and the highest value stands for the group's largest scale.
        "q_scale": np.full((groups, outputs // 8), -1, np.int32),
        "q_scale_max": np.full(groups, SPREAD / 16, np.float16),
        # Each group's width in bits, and its first row in q_weight.
        "q_groups": np.array([(4, group * _GROUP // 8) for group in range(groups)], np.int16).ravel(),
    }
