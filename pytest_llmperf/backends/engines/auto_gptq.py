"""AutoGPTQ, through `AutoGPTQForCausalLM.from_quantized`."""

import inspect
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from auto_gptq import AutoGPTQForCausalLM
from safetensors import safe_open
from transformers.utils import cached_file

from pytest_llmperf.backends import checkpoints
from pytest_llmperf.backends.load_warnings import logged_warnings
from pytest_llmperf.backends.protocol import not_a_model
from pytest_llmperf.backends.pytorch import devices, dtypes
from pytest_llmperf.backends.pytorch.engine import GenerateEngine
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Finding
from pytest_llmperf.records.model_spec import ModelSpec

_KEYWORDS = inspect.signature(AutoGPTQForCausalLM.from_quantized).parameters
if "disable_exllama" not in _KEYWORDS:
    raise InputError("This release of auto-gptq is too old to report its kernel. Install 0.4 or later.")

_NO_EXTENSION = Finding(
    "missing_kernels",
    "auto-gptq's CUDA extension is not installed, so it unpacks every weight in torch for each token.",
    "Install a build of auto-gptq for this torch and CUDA, or load the same checkpoint with exllamav2.",
)
_LOST_EMBEDDINGS = "The tied embeddings are not the checkpoint's, so the output is wrong: save lm_head too."


def load(spec: ModelSpec) -> GenerateEngine:
    device = devices.choose(spec.device)
    checkpoints.read_config(spec)
    options = {"trust_remote_code": False, "revision": spec.revision, **spec.options}
    if not {"device_map", "max_memory"} & set(options):
        options.setdefault("device", device)
    if not _KEYWORDS["use_safetensors"].default and "model.safetensors" in checkpoints.file_names(spec):
        options = {"use_safetensors": True, "model_basename": "model", **options}  # Later releases look there unasked.
    if device == "cpu":
        options.setdefault("torch_dtype", torch.float32)  # Its default of float16 fails there.
    if "torch_dtype" in options:
        options["torch_dtype"] = dtypes.resolve(options["torch_dtype"])
    with logged_warnings(spec) as warned:
        model = AutoGPTQForCausalLM.from_quantized(spec.model, **options)
    where = checkpoints.hub_arguments(spec) | {"subfolder": options.get("subfolder", "")}
    if (saved := _dropped_embeddings(model, where)) is not None:
        model.model.get_input_embeddings().weight.data.copy_(saved)
    return _engine(model, spec, spec.context, warned)


def wrap(model: Any, tokenizer: Any) -> GenerateEngine:
    if not hasattr(model, "quantize_config"):
        raise not_a_model(model)
    saved = _dropped_embeddings(model, {"revision": model.model.config._commit_hash})
    weight = model.model.get_input_embeddings().weight
    lost = saved is not None and not torch.equal(weight.cpu(), saved.to(weight.dtype))
    return _engine(model, tokenizer, None, [_LOST_EMBEDDINGS] if lost else [])


def _engine(model: Any, tokenizer: Any, context: int | None, warned: Sequence[str]) -> GenerateEngine:
    kernels = {_kernel(module) for module in model.modules() if hasattr(module, "qweight")}
    settings = {
        "quantization": "gptq",
        "bits": str(model.quantize_config.bits),
        "kernel": ", ".join(sorted(kernels)),
        "fused_layers": "yes" if model.injected_fused_attention or model.injected_fused_mlp else "no",
    }
    naive = "naive torch" in settings["kernel"] and model.model.device.type != "cpu"
    return GenerateEngine(
        "auto-gptq",
        model,
        inner=model.model,
        tokenizer=tokenizer,
        context=context,
        settings=settings,
        warnings=warned,
        findings=[_NO_EXTENSION] if naive else [],
    )


def _kernel(layer: Any) -> str:
    """Every kernel's class is named QuantLinear, and two of them silently fall back to torch."""
    name = type(layer).__module__.rpartition(".qlinear_")[2]
    if not hasattr(layer, "autogptq_cuda_available"):
        return name
    return name if layer.autogptq_cuda_available and layer.qweight.device.type != "cpu" else f"{name} (naive torch)"


def _dropped_embeddings(model: Any, where: dict[str, Any]) -> torch.Tensor | None:
    """The saved embeddings of a checkpoint that leaves out its tied lm_head, and otherwise None.

    auto-gptq ties such embeddings to the head that it never filled. They then hold whatever the memory held,
    often zeros, so their values cannot tell whether it happened.
    """
    weight = model.model.get_input_embeddings().weight
    if not getattr(model.model.config, "tie_word_embeddings", False) or weight.is_meta:
        return None
    names = [name for name, each in model.model.named_parameters(remove_duplicate=False) if each is weight]
    files = _files_by_tensor(model.quantize_config, where)
    saved = [name for name in names if name in files]
    if len(saved) in (0, len(names)):
        return None
    with safe_open(files[saved[0]], "pt") as tensors:
        embeddings: torch.Tensor = tensors.get_tensor(saved[0])
    return embeddings


def _files_by_tensor(config: Any, where: dict[str, Any]) -> dict[str, Path]:
    """Empty where no safetensors are to be found. A pickled checkpoint keeps both names of a tied weight."""
    if not (config.model_name_or_path and config.model_file_base_name):
        return {}
    name = f"{Path(config.model_file_base_name).name}.safetensors"
    if index := _downloaded(config, f"{name}.index.json", where):
        return {each: index.parent / shard for each, shard in json.loads(index.read_bytes())["weight_map"].items()}
    if not (path := _downloaded(config, name, where)):
        return {}
    with safe_open(path, "pt") as tensors:
        return dict.fromkeys(tensors.keys(), path)


def _downloaded(config: Any, name: str, where: dict[str, Any]) -> Path | None:
    try:
        return Path(str(cached_file(str(config.model_name_or_path), name, **where | {"local_files_only": True})))
    except OSError:
        return None
