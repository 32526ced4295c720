"""GPTQModel, through `GPTQModel.from_quantized`."""

from collections.abc import Sequence
from typing import Any

import torch
from gptqmodel import GPTQModel

from pytest_llmperf.backends import checkpoints
from pytest_llmperf.backends.load_warnings import logged_warnings
from pytest_llmperf.backends.protocol import not_a_model
from pytest_llmperf.backends.pytorch import devices, dtypes
from pytest_llmperf.backends.pytorch.engine import GenerateEngine
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Finding
from pytest_llmperf.records.model_spec import ModelSpec

_TORCH_KERNEL = Finding(
    "missing_kernels",
    "gptqmodel uses its torch fallback, which unpacks every weight for each token.",
    "Install nvcc, so that it can build a kernel, and choose one with options={'backend': 'gptq_marlin'}.",
)


def load(spec: ModelSpec) -> GenerateEngine:
    device = devices.choose(spec.device)
    checkpoints.read_config(spec)
    options = {"trust_remote_code": False, **spec.options}
    if spec.revision:
        options["revision"] = spec.revision
    if "device_map" not in options:
        options.setdefault("device", device)
    # The engine takes a dtype that is a string for "auto".
    for name in {"dtype", "torch_dtype"} & set(options):
        options[name] = dtypes.resolve(options[name])
    with logged_warnings(spec) as warned:
        model = GPTQModel.from_quantized(spec.model, **options)
    return wrap(model, None if spec.tokenizer is None else spec, spec.context, warned)


def wrap(model: Any, tokenizer: Any, context: int | None = None, warned: Sequence[str] = ()) -> GenerateEngine:
    if not hasattr(model, "quantize_config"):
        raise not_a_model(model)
    if not isinstance(model.model, torch.nn.Module):
        raise InputError(
            "This GPTQModel hands its work to another runtime, which does not stream tokens. Choose a kernel of "
            "gptqmodel, such as options={'backend': 'gptq_triton'}, or give measure() a callable."
        )
    config = model.quantize_config
    method = getattr(config, "method", None) or config.quant_method
    settings = {"quantization": str(getattr(method, "value", method)), "bits": str(config.bits)}
    return GenerateEngine(
        "gptqmodel",
        model,
        inner=model.model,
        tokenizer=model.tokenizer if tokenizer is None else tokenizer,
        context=context,
        settings=settings,
        warnings=warned,
        findings=[_TORCH_KERNEL] if any(map(_is_fallback_on_gpu, model.model.modules())) else [],
    )


def _is_fallback_on_gpu(module: Any) -> bool:
    return type(module).__name__ in ("TorchLinear", "TorchQuantLinear") and module.qweight.is_cuda
