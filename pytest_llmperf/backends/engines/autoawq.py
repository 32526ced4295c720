"""AutoAWQ, through `AutoAWQForCausalLM.from_quantized`."""

from collections.abc import Sequence
from typing import Any

from awq import AutoAWQForCausalLM
from awq.modules.fused import attn
from awq.modules.linear import gemm

from pytest_llmperf.backends import checkpoints
from pytest_llmperf.backends.load_warnings import logged_warnings
from pytest_llmperf.backends.protocol import not_a_model
from pytest_llmperf.backends.pytorch import devices
from pytest_llmperf.backends.pytorch.engine import GenerateEngine
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Finding
from pytest_llmperf.records.model_spec import ModelSpec

_INSTALL = "Install autoawq-kernels and flash-attn, built for this torch and CUDA. Fused layers need both."
_NO_EXTENSION = Finding("missing_kernels", "awq_ext is not installed, so autoawq uses a slower kernel.", _INSTALL)
_NOT_FUSED = Finding(
    "fusing_skipped", "fuse_layers is on, but autoawq skipped it, as it does without awq_ext.", _INSTALL
)


def load(spec: ModelSpec) -> GenerateEngine:
    device = devices.choose(spec.device)
    checkpoints.read_config(spec)
    # The engine's own default trusts remote code.
    options = {"trust_remote_code": False, "max_seq_len": spec.context, **spec.options}
    if spec.revision:
        options["download_kwargs"] = {"revision": spec.revision, **options.get("download_kwargs", {})}
    if "max_memory" not in options:
        options.setdefault("device_map", {"": device})
    with logged_warnings(spec) as warned:
        model = AutoAWQForCausalLM.from_quantized(spec.model, **options)
    return wrap(model, spec, options["max_seq_len"], warned, fusing_asked=options.get("fuse_layers", True))


def wrap(
    model: Any, tokenizer: Any, context: int | None = None, warned: Sequence[str] = (), *, fusing_asked: bool = False
) -> GenerateEngine:
    if not hasattr(model, "quant_config"):
        raise not_a_model(model)
    classes = {type(module) for module in model.modules()}
    fused = any(each.__module__.startswith("awq.modules.fused") for each in classes)
    settings = {"quantization": "awq", "bits": str(model.quant_config.w_bit), "fused_layers": "yes" if fused else "no"}
    if gemm.WQLinear_GEMM in classes:
        # This one class falls back through three kernels without a word.
        kernel = "awq_ext" if gemm.awq_ext is not None else "triton" if gemm.TRITON_AVAILABLE else "naive torch"
        settings["kernel"] = f"WQLinear_GEMM ({kernel})"
    if fused:
        if not getattr(attn, "FA_INSTALLED", True) and next(model.parameters()).is_cuda:
            raise InputError('Fused layers need flash-attn. Install it, or give options={"fuse_layers": False}.')
        context = model.config.max_seq_len
        settings["kv_cache"] = "of the fused layers"  # Whatever use_cache says.
    findings = [_NO_EXTENSION] if gemm.WQLinear_GEMM in classes and gemm.awq_ext is None else []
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
        own_cache=_FusedCache(model) if fused else None,
    )


class _FusedCache:
    def __init__(self, model: Any) -> None:
        self._modules = [each for each in model.modules() if type(each).__module__.startswith("awq.modules.fused")]

    def size(self) -> int:
        caches = (each.cache for each in self._modules if isinstance(each, attn.QuantAttentionFused))
        return sum(cache.k.nbytes + cache.v.nbytes for cache in caches)

    def empty(self) -> None:
        """Else a prompt of one token, or of one more than came before, is taken for the last generation's next step."""
        for each in self._modules:
            vars(each).update(dict.fromkeys(vars(each).keys() & {"start_pos", "last_forward_num_tokens"}, 0))
