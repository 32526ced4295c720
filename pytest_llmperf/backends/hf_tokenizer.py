"""Tokenizing with a transformers tokenizer, which `tokenizer=` can give to any backend."""

import importlib.util
from collections.abc import Sequence
from typing import Any

from pytest_llmperf.backends.checkpoints import hub_arguments
from pytest_llmperf.records.errors import InputError, UnavailableError
from pytest_llmperf.records.model_spec import ModelSpec
from pytest_llmperf.records.scrubbing import scrub
from pytest_llmperf.records.workload import Messages


def load(spec: ModelSpec, loader: str = "AutoTokenizer") -> Any:
    """The spec's tokenizer, or else the one saved with its model."""
    if spec.tokenizer is not None and not isinstance(spec.tokenizer, str):
        return spec.tokenizer
    if importlib.util.find_spec("transformers") is None:
        raise UnavailableError("This tokenizer needs transformers. Install it with: pip install transformers")
    import transformers

    source, arguments = spec.tokenizer or spec.model, hub_arguments(spec)
    if spec.tokenizer:
        del arguments["revision"]
    elif "subfolder" in spec.options:
        arguments["subfolder"] = spec.options["subfolder"]
    trusted = spec.options.get("trust_remote_code", False)
    try:
        return getattr(transformers, loader).from_pretrained(source, trust_remote_code=trusted, **arguments)
    except (OSError, ValueError, TypeError) as error:
        cause = scrub(str(error)).partition("\n")[0][:200]
        raise InputError(f"No tokenizer could be loaded from {source!r} ({cause}). Name one with tokenizer=.") from None


def loaded(tokenizer: Any) -> Any:
    """A tokenizer object as it is, or the tokenizer of a `ModelSpec`."""
    if tokenizer is None:
        raise InputError("Text needs a tokenizer. Pass one to wrap(), or give prompt_tokens= instead.")
    return load(tokenizer) if isinstance(tokenizer, ModelSpec) else tokenizer


def decode(tokenizer: Any, ids: Sequence[int]) -> str:
    return str(tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False))


def encode(tokenizer: Any, text: str | Messages) -> list[int]:
    """A processor may stand for the tokenizer, and may hold the only chat template."""
    own, tokenizer = tokenizer, tokenizer.tokenizer if hasattr(tokenizer, "image_processor") else tokenizer
    if isinstance(text, str):
        return list(tokenizer(text)["input_ids"])
    if not (templated := next((each for each in (tokenizer, own) if getattr(each, "chat_template", None)), None)):
        raise no_chat_template()
    rendered = templated.apply_chat_template(list(text), tokenize=False, add_generation_prompt=True)
    return list(tokenizer(rendered, add_special_tokens=False)["input_ids"])


def no_chat_template() -> InputError:
    return InputError("This model's tokenizer has no chat template. Give prompt= instead of messages=.")
