"""AutoAWQ, through `AutoAWQForCausalLM.from_quantized`."""

import inspect
import sys
from collections.abc import Sequence
from typing import Any

from awq import AutoAWQForCausalLM
from awq.modules.fused import attn
from awq.modules.linear import WQLinear_GEMM

from pytest_llmperf.backends import checkpoints
from pytest_llmperf.backends.load_warnings import logged_warnings
from pytest_llmperf.backends.protocol import not_a_model
from pytest_llmperf.backends.pytorch import devices, memory
from pytest_llmperf.backends.pytorch.engine import GenerateEngine
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Finding
from pytest_llmperf.records.model_spec import ModelSpec

_KEYWORDS = inspect.signature(AutoAWQForCausalLM.from_quantized).parameters
if "device_map" not in _KEYWORDS:
    raise InputError("This release of autoawq has no device_map argument. Install 0.1.7 or later.")

# One test must run on both sides of a bump, so either spelling is taken and this release's is passed on.
_CONTEXT = "max_seq_len" if "max_seq_len" in _KEYWORDS else "max_new_tokens"
_EXTENSIONS = ("awq_ext", "awq_inference_engine")
_INSTALL = "Install autoawq-kernels and flash-attn, built for this torch and CUDA. Fused layers need both."
_NO_EXTENSION = Finding("missing_kernels", "awq_ext is not installed, so autoawq uses a slower kernel.", _INSTALL)
_NOT_FUSED = Finding(
    "fusing_skipped", "fuse_layers is on, but autoawq skipped it, as it does without awq_ext.", _INSTALL
)


def load(spec: ModelSpec) -> GenerateEngine:
    device = devices.choose(spec.device)
    checkpoints.read_config(spec)
    # The engine's own default trusts remote code.
    options, source = {"trust_remote_code": False, **spec.options}, spec.model
    options[_CONTEXT] = options.pop("max_seq_len", options.pop("max_new_tokens", spec.context))
    if spec.revision and "download_kwargs" in _KEYWORDS:
        options["download_kwargs"] = {"revision": spec.revision, **options.get("download_kwargs", {})}
    elif spec.revision:
        source = str(checkpoints.folder(spec))
    if "max_memory" not in options:
        options.setdefault("device_map", {"": device})
    with logged_warnings(spec) as warned:
        model = AutoAWQForCausalLM.from_quantized(source, **options)
    return wrap(model, spec, options[_CONTEXT], warned, fusing_asked=options.get("fuse_layers", True))


def wrap(
    model: Any, tokenizer: Any, context: int | None = None, warned: Sequence[str] = (), *, fusing_asked: bool = False
) -> GenerateEngine:
    if not hasattr(model, "quant_config"):
        raise not_a_model(model)
    modules = memory.modules_of(model)
    fused = [each for each in modules if type(each).__module__.startswith("awq.modules.fused")]
    settings = {"quantization": "awq", "bits": str(model.quant_config.w_bit), "fused_layers": "yes" if fused else "no"}
    kernel = _gemm_kernel() if WQLinear_GEMM in map(type, modules) else None
    if kernel:
        settings["kernel"] = f"WQLinear_GEMM ({kernel})"
    if fused:
        if not getattr(attn, "FA_INSTALLED", True) and next(model.parameters()).is_cuda:
            raise InputError('Fused layers need flash-attn. Install it, or give options={"fuse_layers": False}.')
        context = getattr(model.model.config, _CONTEXT)
        settings["kv_cache"] = "of the fused layers"  # Whatever use_cache says.
    findings = [_NO_EXTENSION] if kernel and kernel not in _EXTENSIONS else []
    findings += [_NOT_FUSED] if fusing_asked and not fused else []
    return GenerateEngine(
        "autoawq",
        model,
        inner=model.model,
        tokenizer=tokenizer,
        context=context,
        settings=settings,
        warnings=warned,
        findings=findings,
        own_cache=_FusedCache(fused) if fused else None,
    )


def _gemm_kernel() -> str:
    """WQLinear_GEMM silently falls back through three kernels."""
    known = vars(sys.modules[WQLinear_GEMM.__module__])
    fallback = "triton" if known.get("TRITON_AVAILABLE") else "naive torch"
    return next((name for name in _EXTENSIONS if known.get(name)), fallback)


class _FusedCache:
    def __init__(self, modules: Sequence[Any]) -> None:
        self._modules = modules

    def size(self) -> int:
        caches = (each.cache for each in self._modules if isinstance(each, attn.QuantAttentionFused))
        return sum(cache.k.nbytes + cache.v.nbytes for cache in caches)

    def empty(self) -> None:
        """Without this, autoawq can take a new prompt for the next step of the last generation."""
        for each in self._modules:
            vars(each).update(dict.fromkeys(vars(each).keys() & {"start_pos", "last_forward_num_tokens"}, 0))
