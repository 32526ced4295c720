"""The architectures of the random models, and their weights under transformers' names."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    kv_heads: int
    mlp_width: int
    vocabulary: int
    positions: int
    dtype: str
    """The dtype of the unquantized checkpoint. The tiny models are for CPUs, most of which are slow in 16 bits."""
    experts: int = 0
    takes_images: bool = False


SHAPES = {
    "llama-tiny": Shape(4, 256, 8, 2, 768, vocabulary=2048, positions=8192, dtype="float32"),
    "llama-1b": Shape(22, 2048, 32, 4, 5632, vocabulary=32000, positions=131072, dtype="bfloat16"),
    "llama-7b": Shape(32, 4096, 32, 32, 11008, vocabulary=32000, positions=131072, dtype="bfloat16"),
    "moe-tiny": Shape(4, 256, 8, 2, 512, vocabulary=2048, positions=8192, dtype="float32", experts=4),
    "vlm-tiny": Shape(4, 256, 8, 2, 768, vocabulary=2048, positions=8192, dtype="float32", takes_images=True),
}
EXPERTS_PER_TOKEN = 2
# Small enough that activations stay finite in float16 through 32 layers.
SPREAD = 0.06


@dataclass(frozen=True)
class Weight:
    name: str
    size: tuple[int, ...]
    """(outputs, inputs) for a matrix."""
    quantizable: bool = False

    def generator(self) -> np.random.Generator:
        return np.random.default_rng(zlib.crc32(self.name.encode()))

    def values(self) -> NDArray[np.float32]:
        if len(self.size) == 1:
            return np.full(self.size, not self.name.endswith("bias"), np.float32)
        values = self.generator().random(self.size, np.float32)
        values -= 0.5
        values *= SPREAD
        return values

    def levels(self) -> NDArray[np.uint8]:
        """4-bit weights, two to a byte. They are odd, so that they average the zero point of 8 and add no bias."""
        words = self.generator().bit_generator.random_raw(prod(self.size) // 16)
        return np.asarray(words).view(np.uint8) | np.uint8(0x11)


def shards(shape: Shape) -> Iterator[list[Weight]]:
    """The weights, a layer at a time, so that writing a large model takes little memory."""
    table = (shape.vocabulary, shape.width)
    yield [
        Weight("model.embed_tokens.weight", table),
        Weight("model.norm.weight", (shape.width,)),
        Weight("lm_head.weight", table),
    ]
    for layer in range(shape.layers):
        yield list(_layer(shape, f"model.layers.{layer}"))


def _layer(shape: Shape, prefix: str) -> Iterator[Weight]:
    width, kv_width = shape.width, shape.width // shape.heads * shape.kv_heads
    up, down = (shape.mlp_width, width), (width, shape.mlp_width)
    matrices = {f"self_attn.{name}_proj": (kv_width if name in "kv" else width, width) for name in "qkvo"}
    if shape.experts:
        yield Weight(f"{prefix}.block_sparse_moe.gate.weight", (shape.experts, width))
        for expert in range(shape.experts):
            matrices |= {f"block_sparse_moe.experts.{expert}.w{n}": size for n, size in enumerate((up, down, up), 1)}
    else:
        matrices |= {"mlp.gate_proj": up, "mlp.up_proj": up, "mlp.down_proj": down}
    yield Weight(f"{prefix}.input_layernorm.weight", (width,))
    yield Weight(f"{prefix}.post_attention_layernorm.weight", (width,))
    yield from (Weight(f"{prefix}.{name}.weight", size, quantizable=True) for name, size in matrices.items())
