"""A random model as a Hugging Face folder: safetensors, configuration and tokenizer."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file

from pytest_llmperf.backends.random_models import vision, vocabulary
from pytest_llmperf.backends.random_models.shapes import EXPERTS_PER_TOKEN, Shape, Weight, shards

Quantize = Callable[[Weight], Mapping[str, NDArray[Any]]]
"""From a matrix to the tensors that stand for it, by the last part of their names."""


def write_folder(
    shape: Shape, folder: Path, *, dtype: str, quantize: Quantize | None = None, config: Mapping[str, Any] | None = None
) -> None:
    # The Marlin and Machete kernels refuse a checkpoint in several files. A quantized one is small enough for one.
    groups = [list(chain.from_iterable(shards(shape)))] if quantize else list(shards(shape))
    if shape.takes_images:
        groups = [[replace(each, name=f"language_model.{each.name}") for each in group] for group in groups]
        groups.append(list(vision.weights(shape)))
    weight_map: dict[str, str] = {}
    total_size = 0
    for number, weights in enumerate(groups, 1):
        tensors = {}
        for weight in weights:
            if quantize and weight.quantizable:
                for part, values in quantize(weight).items():
                    tensors[weight.name.removesuffix("weight") + part] = torch.from_numpy(np.ascontiguousarray(values))
            else:
                tensors[weight.name] = torch.from_numpy(weight.values()).to(getattr(torch, dtype))
        file = f"model-{number:05}-of-{len(groups):05}.safetensors" if len(groups) > 1 else "model.safetensors"
        save_file(tensors, str(folder / file), metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
        total_size += sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
    files = {
        "config.json": {**model_config(shape), "torch_dtype": dtype, **(config or {})},
        **vocabulary.tokenizer_files(shape.vocabulary),
    }
    if shape.takes_images:
        files = vision.files(shape, files["config.json"])
    if len(groups) > 1:
        files["model.safetensors.index.json"] = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")


def model_config(shape: Shape) -> dict[str, Any]:
    family: dict[str, Any] = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    if shape.experts:
        family = {
            "model_type": "mixtral",
            "architectures": ["MixtralForCausalLM"],
            "num_local_experts": shape.experts,
            "num_experts_per_tok": EXPERTS_PER_TOKEN,
            "sliding_window": None,
        }
    return family | {
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.width,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "intermediate_size": shape.mlp_width,
        "vocab_size": shape.vocabulary,
        "max_position_embeddings": shape.positions,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "bos_token_id": vocabulary.BOS_ID,
        "eos_token_id": vocabulary.EOS_ID,
    }
