"""What llama-cpp-python has renamed or gained since 0.2.20. The installed release is asked what it has."""

import ctypes
from collections.abc import Callable
from typing import Any

import llama_cpp
import numpy as np

from pytest_llmperf.records.errors import InputError

if not hasattr(llama_cpp, "llama_model_meta_count"):
    raise InputError("This llama-cpp-python cannot read a model's metadata. Install 0.2.20 or later.")

_LONGEST_VALUE = 2**16


def _function(*names: str) -> Any:
    return next((getattr(llama_cpp, name) for name in names if hasattr(llama_cpp, name)), None)


reset_counters = _function("llama_perf_context_reset", "llama_reset_timings")
counters = _function("llama_perf_context", "llama_get_timings")
new_context = _function("llama_init_from_model", "llama_new_context_with_model")
_is_an_end = _function("llama_vocab_is_eog", "llama_token_is_eog")
synchronize = _function("llama_synchronize") or (lambda _context: None)
# Release 0.3 moved sampling into llama.cpp. Since then, a higher log level is also a more severe one.
SAMPLES_IN_PYTHON = not hasattr(llama_cpp, "llama_sampler_init_greedy")


def supports_gpu() -> bool:
    if ask := _function("llama_supports_gpu_offload"):
        return bool(ask())
    library = llama_cpp.llama_cpp._lib
    return any(hasattr(library, name) for name in ("ggml_init_cublas", "ggml_metal_init", "ggml_cl_init"))


def in_use(model: Any, function: str, *fields: str) -> int:
    """A setting of the context: the value that llama.cpp really uses, or else the value that was asked for."""
    if ask := _function(function):
        return int(ask(model.ctx))
    return int(next(getattr(model.context_params, name) for name in fields if hasattr(model.context_params, name)))


def metadata(model: Any) -> dict[str, str]:
    def read(function: Any, index: int) -> str:
        text = ctypes.create_string_buffer(_LONGEST_VALUE)
        function(model.model, index, text, len(text))
        return text.value.decode(errors="replace")

    return getattr(model, "metadata", None) or {
        read(llama_cpp.llama_model_meta_key_by_index, index): read(llama_cpp.llama_model_meta_val_str_by_index, index)
        for index in range(llama_cpp.llama_model_meta_count(model.model))
    }


def ends_text(model: Any, token: int) -> bool:
    if _is_an_end:
        return bool(_is_an_end(getattr(model._model, "vocab", model.model), token))
    return bool(token == model.token_eos())


def last_logits(model: Any) -> Any:
    if SAMPLES_IN_PYTHON:
        return model.scores[model.n_tokens - 1].copy()
    return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),)).copy()


def chat_formatter(template: str, **tokens: str) -> Callable[[list[Any]], str]:
    if formatter := getattr(llama_cpp.llama_chat_format, "Jinja2ChatFormatter", None):
        own = formatter(template, **tokens)
        return lambda messages: str(own(messages=messages).prompt)
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    ours = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(template)
    return lambda messages: ours.render(messages=messages, add_generation_prompt=True, **tokens)
