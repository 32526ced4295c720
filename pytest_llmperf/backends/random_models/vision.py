"""What makes a random model a vision-language one: an encoder and a processor, as in LLaVA."""

from collections.abc import Iterator
from typing import Any

from pytest_llmperf.backends.random_models import vocabulary
from pytest_llmperf.backends.random_models.shapes import Shape, Weight

_PIXELS, _PATCH, _LAYERS, _WIDTH, _HEADS, _MLP_WIDTH = 224, 16, 4, 256, 8, 1024
_CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message['role'] }}\n"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for part in message['content'] %}"
    "{{ '<image>' if part['type'] == 'image' else part['text'] }}{% endfor %}{% endif %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def weights(shape: Shape) -> Iterator[Weight]:
    """Under the names that every release of transformers loads."""
    tower, square = "vision_tower.vision_model", (_WIDTH, _WIDTH)
    yield Weight(f"{tower}.embeddings.class_embedding", (_WIDTH,))
    yield Weight(f"{tower}.embeddings.patch_embedding.weight", (_WIDTH, 3, _PATCH, _PATCH))
    yield Weight(f"{tower}.embeddings.position_embedding.weight", ((_PIXELS // _PATCH) ** 2 + 1, _WIDTH))
    with_bias: dict[str, tuple[int, ...]] = {
        f"{tower}.pre_layrnorm": (_WIDTH,),
        f"{tower}.post_layernorm": (_WIDTH,),
        "multi_modal_projector.linear_1": (shape.width, _WIDTH),
        "multi_modal_projector.linear_2": (shape.width, shape.width),
    }
    for layer in (f"{tower}.encoder.layers.{number}" for number in range(_LAYERS)):
        with_bias |= {f"{layer}.self_attn.{name}_proj": square for name in ("q", "k", "v", "out")}
        with_bias |= {f"{layer}.layer_norm{number}": (_WIDTH,) for number in (1, 2)}
        with_bias |= {f"{layer}.mlp.fc1": (_MLP_WIDTH, _WIDTH), f"{layer}.mlp.fc2": (_WIDTH, _MLP_WIDTH)}
    for name, size in with_bias.items():
        yield from (Weight(f"{name}.weight", size), Weight(f"{name}.bias", size[:1]))


def files(shape: Shape, text_config: dict[str, Any]) -> dict[str, Any]:
    """The files that replace those of a text model. The last token of the vocabulary stands for an image patch."""
    tokenizer = vocabulary.tokenizer_files(shape.vocabulary, last="<image>")
    tokenizer["tokenizer_config.json"]["chat_template"] = _CHAT_TEMPLATE
    encoder = {
        "model_type": "clip_vision_model",
        "image_size": _PIXELS,
        "patch_size": _PATCH,
        "num_hidden_layers": _LAYERS,
        "hidden_size": _WIDTH,
        "num_attention_heads": _HEADS,
        "intermediate_size": _MLP_WIDTH,
    }
    return tokenizer | {
        "config.json": {
            "model_type": "llava",
            "architectures": ["LlavaForConditionalGeneration"],
            "torch_dtype": text_config["torch_dtype"],
            "tie_word_embeddings": False,
            "image_token_index": shape.vocabulary - 1,
            "text_config": text_config,
            "vision_config": encoder,
        },
        "chat_template.json": {"chat_template": _CHAT_TEMPLATE},
        "processor_config.json": {
            "processor_class": "LlavaProcessor",
            "patch_size": _PATCH,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
        "preprocessor_config.json": {
            "image_processor_type": "CLIPImageProcessor",
            "size": {"shortest_edge": _PIXELS},
            "crop_size": {"height": _PIXELS, "width": _PIXELS},
        },
    }
