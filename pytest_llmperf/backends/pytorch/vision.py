"""Images for a vision-language model of transformers: its processor, and where its encoder runs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from pytest_llmperf.backends import hf_tokenizer
from pytest_llmperf.records.errors import PromptError
from pytest_llmperf.records.model_spec import ModelSpec
from pytest_llmperf.records.workload import Messages

_ENCODERS = ("vision_tower", "vision_model", "visual", "vision_encoder")


def processor_of(model: Any, source: Any) -> Any:
    """`source` is a processor, a `ModelSpec` or `None`."""
    if _encoder(model) is None:
        raise PromptError(f"A {type(model).__name__} takes no images. Name a vision-language model.")
    processor = hf_tokenizer.load(source, "AutoProcessor") if isinstance(source, ModelSpec) else source
    if not hasattr(processor, "image_processor"):
        raise PromptError("Images need the model's processor. Pass the processor in place of the tokenizer.")
    if not processor.chat_template:
        raise PromptError(
            "This model's processor has no chat template to place the images in the prompt. Set its chat_template."
        )
    return processor


def process(processor: Any, chats: Sequence[Messages], model: Any) -> tuple[list[list[int]], Mapping[str, Any]]:
    """The token ids, and the other inputs of `generate`, on the model's device."""
    inputs = processor.apply_chat_template(
        list(map(list, chats)), add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    ids = inputs.pop("input_ids").tolist()
    inputs.pop("attention_mask", None)
    return ids, dict(inputs.to(device="cpu" if model.device.type == "meta" else model.device, dtype=model.dtype))


def after_the_last_image(model: Any, ids: Sequence[int]) -> int:
    """How many leading tokens a cache must hold for the pixels to be needless."""
    token: Any = getattr(model.config, "image_token_id", None) or getattr(model.config, "image_token_index", None)
    return len(ids) - list(reversed(ids)).index(token) if token in ids else len(ids)


@contextmanager
def around_encoder(model: Any, mark: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
    encoder = _encoder(model)
    with ExitStack() as hooks, ExitStack() as marked:
        hooks.enter_context(encoder.register_forward_pre_hook(lambda *_: marked.enter_context(mark()) and None))
        hooks.enter_context(encoder.register_forward_hook(lambda *_: marked.close()))
        yield


def _encoder(model: Any) -> Any:
    return next((module for name, module in model.named_modules() if name.rpartition(".")[2] in _ENCODERS), None)
