"""What a loaded `Llama` really uses. `log` is that of its load, and `None` for a model that the user loaded."""

import re
from typing import Any

import llama_cpp

from pytest_llmperf.backends.engines.llama_cpp import load_log, releases
from pytest_llmperf.backends.engines.llama_cpp.load_log import Log
from pytest_llmperf.records.samples import Memory

_KV_TYPES = {0: "f32", 1: "f16", 2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0", 20: "iq4_nl", 30: "bf16"}


def settings(model: Any, log: Log | None) -> dict[str, str]:
    asked = model.context_params
    on_gpu, layers = _gpu_layers(model)
    flash = asked.flash_attn_type > 0 if hasattr(asked, "flash_attn_type") else getattr(asked, "flash_attn", False)
    types = (asked.type_k, asked.type_v) if hasattr(asked, "type_k") else (int(asked.f16_kv),)
    kv_types = "/".join(dict.fromkeys(_KV_TYPES.get(each, str(each)) for each in types))
    asked_place = _gpu(model) if on_gpu and getattr(asked, "offload_kqv", True) else "cpu"
    kv_places = log.buffers("KV", "RS") if log and log.weight_buffers() else [asked_place]
    found = {
        "quantization": _file_type(model),
        "bits": f"{8 * llama_cpp.llama_model_size(model.model) / llama_cpp.llama_model_n_params(model.model):.1f}",
        "kernel": ", ".join(log.weight_buffers() or [asked_place.upper()]) if log else "",
        "attention": "flash" if flash else "plain",
        "kv_cache": f"{kv_types} on {' and '.join(kv_places)}",
        "gpu_layers": f"{on_gpu} of {layers}",
        "threads": str(releases.in_use(model, "llama_n_threads", "n_threads")),
        "prompt_threads": str(releases.in_use(model, "llama_n_threads_batch", "n_threads_batch")),
        "prompt_batch": str(releases.in_use(model, "llama_n_ubatch", "n_ubatch", "n_batch")),
        "build": _build_flags(),
    }
    return {name: value for name, value in found.items() if value}


def weight_bytes(model: Any, log: Log | None) -> dict[str, int]:
    """llama.cpp never moves the input embeddings to a GPU, so with every layer there they are not counted."""
    total = llama_cpp.llama_model_size(model.model)
    on_gpu, layers = _gpu_layers(model)
    if log and log.weight_buffers():
        # The CPU's own buffers can overlap: a mapping of the file, and a repacked copy.
        places = {place: size for place, size in log.buffers("model").items() if place != "cpu"}
    else:
        places = {_gpu(model): total * on_gpu // layers} if on_gpu else {}
    if on_gpu < layers or not places:
        places["cpu"] = max(total - sum(places.values()), 1)
    return places


def memory(model: Any, log: Log | None) -> Memory | None:
    """The weights, the KV cache and the compute buffers, on the GPUs if they hold any weights."""
    weights = weight_bytes(model, log)
    buffers = (log or _log_of_a_second_context(model)).buffers("KV", "RS", "compute", "output")
    places = [place for place in weights if place != "cpu"] or ["cpu"]
    if not any(place in buffers for place in places):
        return None
    held = sum(weights[place] + buffers.get(place, 0) for place in places)
    return Memory(held, f"llama.cpp buffers on {places[0].partition(':')[0]}")


def traffic(model: Any, log: Log | None) -> tuple[int | None, int | None]:
    """The bytes that a step reads: of the weights, and of the KV cache for each position."""
    is_windowed = any(key.endswith("attention.sliding_window") for key in releases.metadata(model))
    kv_bytes = sum(log.buffers("KV").values()) // model.n_ctx() if log and not is_windowed else None
    # The API does not tell the size of single tensors, so the share of the experts is unknown.
    if _of_architecture(model, "expert_count"):
        return None, kv_bytes
    weights, table = llama_cpp.llama_model_n_params(model.model), model.n_vocab() * model.n_embd()
    # Only one row of the embeddings is read. Where they double as the output layer, this errs towards a higher limit.
    return round(llama_cpp.llama_model_size(model.model) * (1 - table / weights)), kv_bytes


def _log_of_a_second_context(model: Any) -> Log:
    """A second context with the same settings has buffers of the same sizes. If it does not fit, the log is empty."""
    with load_log.listen() as log:
        context = releases.new_context(model.model, model.context_params)
        if not context:
            return Log()
        llama_cpp.llama_free(context)
    return log


def _gpu_layers(model: Any) -> tuple[int, int]:
    """The number of layers on a GPU, and of all layers. The output layer counts as one."""
    layers = _of_architecture(model, "block_count") + 1
    asked = model.model_params.n_gpu_layers if releases.supports_gpu() else 0
    return layers if asked < 0 else min(asked, layers), layers


def _of_architecture(model: Any, key: str) -> int:
    metadata = releases.metadata(model)
    return int(metadata.get(f"{metadata.get('general.architecture')}.{key}", 0))


def _gpu(model: Any) -> str:
    build = _build_flags()
    kind = "cuda" if "CUDA:" in build else "rocm" if "ROCm:" in build else "gpu"
    return "mps" if re.search("Metal:|MTL:", build) else f"{kind}:{model.model_params.main_gpu}"


def _file_type(model: Any) -> str:
    """Such as Q4_K_M."""
    number = releases.metadata(model).get("general.file_type")
    names = (
        name for name, value in vars(llama_cpp).items() if name.startswith("LLAMA_FTYPE_") and str(value) == number
    )
    return re.sub("^LLAMA_FTYPE_(MOSTLY_|ALL_)?", "", next(names, ""))


def _build_flags() -> str:
    """From "CPU : SSE3 = 1 | AVX = 1 | " to "CPU: SSE3 AVX"."""
    flags: str = llama_cpp.llama_print_system_info().decode(errors="replace")
    return " ".join(re.sub(r" = 1 \|", "", flags).replace(" = ", "=").replace(" :", ":").replace("|", "").split())
