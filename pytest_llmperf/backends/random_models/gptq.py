"""4-bit symmetric GPTQ: eight inputs packed into each int32."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_llmperf.backends.random_models.folder import write_folder
from pytest_llmperf.backends.random_models.shapes import SPREAD, Shape, Weight

_GROUP = 128


def write(shape: Shape, folder: Path) -> None:
    config = {"quant_method": "gptq", "bits": 4, "group_size": _GROUP, "desc_act": False, "sym": True}
    write_folder(shape, folder, dtype="float16", quantize=_quantize, config={"quantization_config": config})
    # auto-gptq looks nowhere else in a folder. It warns of any key that it does not know.
    del config["quant_method"]
    (folder / "quantize_config.json").write_text(json.dumps(config), encoding="utf-8")


def _quantize(weight: Weight) -> dict[str, NDArray[Any]]:
    outputs, inputs = weight.size
    groups = inputs // _GROUP
    return {
        "qweight": weight.levels().view(np.int32).reshape(inputs // 8, outputs),
        # The format stores each zero point less one.
        "qzeros": np.full((groups, outputs // 8), 0x77777777, np.int32),
        "scales": np.full((groups, outputs), SPREAD / 16, np.float16),
        "g_idx": np.arange(inputs, dtype=np.int32) // _GROUP,
    }
