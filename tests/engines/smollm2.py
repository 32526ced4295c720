"""SmolLM2-135M-Instruct, quantized here into each format and kept in the cache folder.

Weights are rounded to the nearest level. GPTQ's and AWQ's searches would choose better levels, but they take a
CPU many minutes, and they leave the format and the kernels the same.
"""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import smollm2_gguf
from filelock import FileLock

REPOSITORY = smollm2_gguf.REPOSITORY
GROUP = 32
# Read now, since pytester moves the home folder.
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pytest-llmperf", "tests")


def quantized(file_format):
    """The folder of the model as "gguf" or "gptq8" in 8 bits, or as "gguf4", "gptq" or "awq" in 4."""
    folder = _CACHE / f"smollm2-135m-{file_format}-1"
    _CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            partial.mkdir(exist_ok=True)
            if kind := {"gguf": "Q8_0", "gguf4": "Q4_0"}.get(file_format):
                smollm2_gguf.write(partial / f"model.{kind}.gguf", kind)
            else:
                _write_packed(partial, file_format.removesuffix("8"), 8 if file_format == "gptq8" else 4)
            partial.rename(folder)
    return folder


def _write_packed(folder, method, bits):
    from huggingface_hub import snapshot_download
    from safetensors.numpy import save_file
    from safetensors.torch import load_file

    source = Path(snapshot_download(REPOSITORY, allow_patterns=["config.json", "tok*.json", "*.safetensors"]))
    weights = {name: each.float().numpy() for name, each in load_file(source / "model.safetensors").items()}
    tensors = {}
    for name, values in weights.items():
        if name.endswith("_proj.weight"):
            parts = _PACK[method](*_round(values, bits), bits)
            tensors |= {name.removesuffix("weight") + part: np.ascontiguousarray(each) for part, each in parts.items()}
        else:
            tensors[name] = values.astype(np.float16)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    settings = {"bits": bits, "group_size": GROUP}
    settings |= {"sym": True, "desc_act": False} if method == "gptq" else {"version": "gemm", "zero_point": True}
    config = json.loads((source / "config.json").read_text())
    config |= {"torch_dtype": "float16", "quantization_config": {"quant_method": method, **settings}}
    (folder / "config.json").write_text(json.dumps(config))
    if method == "gptq":
        (folder / "quantize_config.json").write_text(json.dumps(settings))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)


def _round(values, bits):
    """Levels about their middle, as (inputs, outputs), and scales, as (groups, outputs)."""
    groups = values.T.reshape(-1, GROUP, len(values))
    middle = 2 ** (bits - 1)
    scales = (np.abs(groups).max(axis=1) / (middle - 0.5)).clip(min=1e-6).astype(np.float16)
    levels = (np.rint(groups / scales[:, None]) + middle).clip(0, 2 * middle - 1).astype(np.uint32)
    return levels.reshape(-1, len(values)), scales


def _pack_rows(levels, bits, order=None):
    words, order = levels.reshape(len(levels), -1, 32 // bits), order or range(32 // bits)
    return sum(words[..., source] << np.uint32(bits * place) for place, source in enumerate(order)).view(np.int32)


def _pack_gptq(levels, scales, bits):
    return {
        "qweight": _pack_rows(levels.T, bits).T,
        "qzeros": _pack_rows(np.full(scales.shape, 2 ** (bits - 1) - 1, np.uint32), bits),  # Stored less one.
        "scales": scales,
        "g_idx": np.arange(len(levels), dtype=np.int32) // GROUP,
    }


def _pack_awq(levels, scales, bits):
    return {
        "qweight": _pack_rows(levels, bits, order=(0, 2, 4, 6, 1, 3, 5, 7)),
        "qzeros": _pack_rows(np.full(scales.shape, 8, np.uint32), bits),
        "scales": scales,
    }


_PACK = {"gptq": _pack_gptq, "awq": _pack_awq}
