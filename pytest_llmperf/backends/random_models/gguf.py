"""A Q4_0 GGUF, written without torch: blocks of 32 weights, each a 16-bit scale and 16 bytes of levels."""

import importlib.util
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_llmperf.backends.random_models import vocabulary
from pytest_llmperf.backends.random_models.shapes import EXPERTS_PER_TOKEN, SPREAD, Shape, Weight
from pytest_llmperf.records.errors import UnavailableError

if importlib.util.find_spec("gguf") is None:
    raise UnavailableError("A random: model in GGUF format needs gguf. Install it with: pip install gguf")

import gguf

_BLOCK_WEIGHTS, _BLOCK_BYTES = 32, 18


def write(shape: Shape, folder: Path) -> None:
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    _describe(writer, shape)
    weights = list(_weights(shape))
    for weight in weights:
        if weight.quantizable:
            size = (*weight.size[:-1], weight.size[-1] // _BLOCK_WEIGHTS * _BLOCK_BYTES)
            writer.add_tensor_info(weight.name, size, np.dtype(np.uint8), prod(size), gguf.GGMLQuantizationType.Q4_0)
        else:
            writer.add_tensor_info(weight.name, weight.size, np.dtype(np.float32), 4 * prod(weight.size))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for weight in weights:
        writer.write_tensor_data(_blocks(weight) if weight.quantizable else weight.values())
    writer.close()


def _describe(writer: Any, shape: Shape) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.width)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_feed_forward_length(shape.mlp_width)
    writer.add_context_length(shape.positions)
    writer.add_layer_norm_rms_eps(1e-5)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(EXPERTS_PER_TOKEN)
    tokens = vocabulary.tokens(shape.vocabulary)
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if token in vocabulary.SPECIAL_TOKENS else kinds.NORMAL for token in tokens])
    # llama.cpp insists on a merge. This one never applies, since nothing forms its second half.
    writer.add_token_merges([f"{tokens[-1][0]} {tokens[-1][1:]}"])
    writer.add_bos_token_id(vocabulary.BOS_ID)
    writer.add_eos_token_id(vocabulary.EOS_ID)
    writer.add_add_bos_token(False)
    writer.add_chat_template(vocabulary.CHAT_TEMPLATE)


def _weights(shape: Shape) -> Iterator[Weight]:
    """Under llama.cpp's names. It stacks the experts of a layer in one tensor."""
    width, kv_width = shape.width, shape.width // shape.heads * shape.kv_heads
    stack, suffix = ((shape.experts,), "_exps") if shape.experts else ((), "")
    up, down = (*stack, shape.mlp_width, width), (*stack, width, shape.mlp_width)
    matrices: dict[str, tuple[int, ...]] = {
        "attn_q": (width, width),
        "attn_k": (kv_width, width),
        "attn_v": (kv_width, width),
        "attn_output": (width, width),
        f"ffn_gate{suffix}": up,
        f"ffn_up{suffix}": up,
        f"ffn_down{suffix}": down,
    }
    yield Weight("token_embd.weight", (shape.vocabulary, width), quantizable=True)
    yield Weight("output_norm.weight", (width,))
    yield Weight("output.weight", (shape.vocabulary, width), quantizable=True)
    for layer in range(shape.layers):
        yield Weight(f"blk.{layer}.attn_norm.weight", (width,))
        yield Weight(f"blk.{layer}.ffn_norm.weight", (width,))
        if shape.experts:
            yield Weight(f"blk.{layer}.ffn_gate_inp.weight", (shape.experts, width))
        yield from (Weight(f"blk.{layer}.{name}.weight", size, quantizable=True) for name, size in matrices.items())


def _blocks(weight: Weight) -> NDArray[np.uint8]:
    blocks = np.empty((prod(weight.size) // _BLOCK_WEIGHTS, _BLOCK_BYTES), np.uint8)
    blocks[:, :2] = np.array([SPREAD / 16], np.float16).view(np.uint8)
    blocks[:, 2:] = weight.levels().reshape(len(blocks), -1)
    return blocks
