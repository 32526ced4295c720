"""ExLlamaV2, through its dynamic generator. It loads EXL2 and GPTQ checkpoints."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import exllamav2
import torch
from exllamav2 import attn
from exllamav2.generator import ExLlamaV2DynamicGenerator, ExLlamaV2DynamicJob, ExLlamaV2Sampler

from pytest_llmperf.backends import checkpoints, hf_tokenizer
from pytest_llmperf.backends.load_warnings import logged_warnings
from pytest_llmperf.backends.protocol import Reply, Request, not_a_model
from pytest_llmperf.backends.pytorch import devices, memory
from pytest_llmperf.records.errors import InputError, InvalidMeasurementError, unknown_name
from pytest_llmperf.records.measurement import Finding, Setup
from pytest_llmperf.records.model_spec import ModelSpec
from pytest_llmperf.records.samples import Memory
from pytest_llmperf.records.workload import Messages

# The generator takes only a cache of whole pages.
_PAGE = 256
# The kernels are captured in CUDA graphs at their 205th call, which changes the speed.
_STEPS_TO_GRAPHS = 210
_ANY_AMOUNT_GIB = 99999
_CACHES = {f"ExLlamaV2Cache{kind}" for kind in ("", "_Q4", "_Q6", "_Q8")}
_GENERATOR_OPTIONS = set(inspect.signature(ExLlamaV2DynamicGenerator).parameters) - {
    "model",
    "cache",
    "tokenizer",
    "max_seq_len",
    "kwargs",
}
_OTHER_OPTIONS = {"gpu_split", "cache", "subfolder", "trust_remote_code", *checkpoints.HUB_OPTIONS}
_SAMPLING = set(inspect.signature(ExLlamaV2Sampler.Settings).parameters)
_NO_FLASH_ATTN = Finding(
    "no_flash_attn",
    "exllamav2 runs without flash-attn, so attention is slow and large on long prompts, and the cache is not paged.",
    "Install flash-attn, built for this torch and CUDA.",
)


def load(spec: ModelSpec) -> "GeneratorEngine":
    index = int(devices.choose(spec.device or "cuda").partition(":")[2])
    checkpoints.read_config(spec)
    cache_class = spec.options.get("cache", "ExLlamaV2Cache")
    if cache_class not in _CACHES:
        raise unknown_name("exllamav2 cache", str(cache_class), _CACHES)
    context = spec.options.get("max_seq_len", spec.context)
    folder = checkpoints.folder(spec)
    with logged_warnings(spec) as warned:
        model = exllamav2.ExLlamaV2(_configure(exllamav2.ExLlamaV2Config(str(folder)), context, spec.options))
        model.load(spec.options.get("gpu_split", [0] * index + [_ANY_AMOUNT_GIB]))
        cache = getattr(exllamav2, cache_class)(model, max_seq_len=model.config.max_seq_len)
        generator = _generator(model, cache, exllamav2.ExLlamaV2Tokenizer(model.config), spec.options)
    tokenizer = None if spec.tokenizer is None else hf_tokenizer.load(spec)
    return GeneratorEngine(generator, tokenizer, context, warned, owned=True)


def wrap(model: Any, tokenizer: Any) -> "GeneratorEngine":
    """Takes a dynamic generator, or a loaded model, which is then given a cache and a generator."""
    native = tokenizer if isinstance(tokenizer, exllamav2.ExLlamaV2Tokenizer) else None
    if isinstance(model, exllamav2.ExLlamaV2):
        if not model.loaded:
            raise InputError("This ExLlamaV2 has no weights yet. Call its load() before wrap().")
        cache = exllamav2.ExLlamaV2Cache(model, max_seq_len=_whole_pages(model.config.max_seq_len))
        model = _generator(model, cache, native or exllamav2.ExLlamaV2Tokenizer(model.config), {})
    if not isinstance(model, ExLlamaV2DynamicGenerator):
        raise not_a_model(model)
    return GeneratorEngine(model, None if native else tokenizer, min(model.max_seq_len, model.max_total_tokens))


def _configure(config: Any, context: int, options: Mapping[str, Any]) -> Any:
    # In 0.3.2 the path through torch's SDPA applies no causal mask. flash-attn and xformers still come first.
    config.no_sdpa = True
    config.arch_compat_overrides()
    for name, value in options.items():
        if name not in _GENERATOR_OPTIONS | _OTHER_OPTIONS:
            if name not in vars(config):
                raise unknown_name("exllamav2 option", name, {*vars(config), *_GENERATOR_OPTIONS, *_OTHER_OPTIONS})
            setattr(config, name, value)
    config.max_seq_len = _whole_pages(context)
    config.max_input_len = min(config.max_input_len, config.max_seq_len)
    return config


def _generator(model: Any, cache: Any, tokenizer: Any, options: Mapping[str, Any]) -> Any:
    defaults = {"paged": attn.has_flash_attn_with_paged and not model.config.no_flash_attn, "max_batch_size": 1}
    asked = {name: value for name, value in options.items() if name in _GENERATOR_OPTIONS}
    return ExLlamaV2DynamicGenerator(model, cache, tokenizer, **defaults | asked)


def _whole_pages(tokens: int) -> int:
    return -(-tokens // _PAGE) * _PAGE


class GeneratorEngine:
    """`model` is the dynamic generator. `tokenizer` is a transformers tokenizer to use in place of its own."""

    def __init__(
        self, generator: Any, tokenizer: Any, context: int, warned: Sequence[str] = (), *, owned: bool = False
    ) -> None:
        config = generator.model.config
        self.model = generator
        self.tokenizer = generator.tokenizer if tokenizer is None else tokenizer
        self.context: int | None = context - generator.num_draft_tokens
        self.vocabulary_size: int = config.vocab_size
        self.warmup_tokens = 0 if config.no_graphs else _STEPS_TO_GRAPHS
        self._warned = tuple(warned)
        self._owned = owned

    def tokenize(self, text: str | Messages) -> Sequence[int]:
        if self.tokenizer is not self.model.tokenizer:
            return hf_tokenizer.encode(self.tokenizer, text)
        if not isinstance(text, str):
            return hf_tokenizer.encode(self._chat_tokenizer, text)
        add_bos = (self.tokenizer.tokenizer_config_dict or {}).get("add_bos_token", False)
        return list(self.tokenizer.encode(text, add_bos=add_bos, encode_special_tokens=True)[0].tolist())

    def detokenize(self, ids: Sequence[int]) -> str:
        is_own = self.tokenizer is self.model.tokenizer
        return hf_tokenizer.decode(self._chat_tokenizer if is_own else self.tokenizer, ids)

    def reset(self) -> None:
        self.model.clear_queue()
        self.model.reset_page_table()
        devices.synchronize()

    def generate(self, request: Request, on_step: Callable[[Sequence[int]], None]) -> Reply:
        prompt = request.only_prompt("exllamav2")
        seed, sampling = request.sampler()
        for name in sampling.keys() - _SAMPLING:
            raise unknown_name("exllamav2 keyword in generate:", name, _SAMPLING | {"seed"})
        settings = ExLlamaV2Sampler.Settings.greedy if seed is None else ExLlamaV2Sampler.Settings
        # With no stop conditions, a job runs past the end of text. It stops short by the length of a draft.
        job = ExLlamaV2DynamicJob(
            input_ids=torch.tensor([prompt]),
            max_new_tokens=request.new_tokens + self.model.num_draft_tokens,
            gen_settings=settings(**sampling),
            seed=seed,
            stop_conditions=self._ends() if request.may_stop else None,
        )
        self.model.enqueue(job)
        known = len(prompt)
        while self.model.num_remaining_jobs():
            self.model.iterate()
            # The results hold back a token that ends in mid-character, so read the sequence itself.
            new = job.sequences[0].sequence_ids.torch()[0, known:].tolist()
            known += len(new)
            for token in new:
                on_step((token,))
        # The graphs last as long as the model, so later measurements need not wait for them again.
        self.warmup_tokens = max(self.warmup_tokens - (known - len(prompt)), 0)
        cached = job.cached_pages * self.model.page_size + job.cached_tokens
        # A job's last draft stays in the cache, and this prompt may happen to go on as it guessed.
        if cached > (request.cached_tokens + self.model.num_draft_tokens if request.cached_tokens else 0):
            raise InvalidMeasurementError(
                "cache_hit",
                "exllamav2 took part of the prompt from its cache. "
                "Make sure that nothing else uses this generator while it is measured.",
            )
        return Reply(cached_tokens=cached)

    def _ends(self) -> list[int]:
        """The config has no such attribute where the checkpoint has no generation_config.json."""
        ends = getattr(self.model.model.config, "generation_config", {}).get("eos_token_id")
        return list({self.model.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None})

    def peak_memory(self, generate: Callable[[], object]) -> Memory | None:
        """The cache and the scratch space are set aside at load, through torch like everything else."""
        scratch = sum(context.scratch_bytes for context in self.model.model.device_context if context)
        return memory.peak({"cuda": sum(self._weight_bytes().values()) + self._cache_bytes() + scratch}, generate)

    def describe(self) -> Setup:
        model, cache = self.model.model, self.model.cache
        attention, warned = _attention(self.model), self._warned
        if attention == "sdpa" and exllamav2.__version__ == "0.3.2":
            warned += ("In exllamav2 0.3.2, SDPA applies no causal mask and the output is wrong. Set no_sdpa=True.",)
        cache_places = sorted({str(tensor.device) for tensor in cache.all_tensors()})
        settings = {
            **_quantization(model),
            "dtype": "float16",
            "attention": attention,
            "kv_cache": f"{type(cache).__name__} on {' and '.join(cache_places)}",
            "cuda_graphs": "no" if model.config.no_graphs else "yes",
            "threads": str(torch.get_num_threads()),
            "build": f"torch {torch.__version__}",
        }
        weights, cache_bytes = self._weight_bytes(), self._cache_bytes()
        return Setup(
            "exllamav2",
            settings,
            weights,
            warned,
            # exllamav2 does not report which experts a token uses, so the bytes read in a step are unknown.
            step_bytes=None if model.config.num_experts else sum(weights.values()),
            kv_bytes=None
            if getattr(model.config, "sliding_window", 0)
            else cache_bytes // (cache.max_seq_len * cache.batch_size),
            findings=() if attention.startswith("flash-attn") else (_NO_FLASH_ATTN,),
        )

    def close(self) -> None:
        if self._owned:
            self.model.model.unload()
        self.model = self.tokenizer = None
        devices.release()

    @cached_property
    def _chat_tokenizer(self) -> Any:
        """exllamav2 applies no chat templates."""
        return hf_tokenizer.load(ModelSpec(self.model.model.config.model_dir))

    def _cache_bytes(self) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in self.model.cache.all_tensors())

    def _weight_bytes(self) -> dict[str, int]:
        """The engine always keeps the input embeddings on the CPU, so they are not counted as offloaded."""
        places: Counter[str] = Counter()
        for module in self.model.model.modules:
            if module.device() != "cpu":
                places[module.device()] += module.weight_footprint()
        return dict(places)


def _attention(generator: Any) -> str:
    config = generator.model.config
    if attn.has_flash_attn and not config.no_flash_attn:
        return "flash-attn, paged" if generator.paged else "flash-attn"
    if attn.has_xformers and not config.no_xformers:
        return "xformers"
    return "sdpa" if attn.has_lower_right_sdpa and not config.no_sdpa and not config.attn_logit_softcapping else "eager"


def _quantization(model: Any) -> dict[str, str]:
    """EXL2 mixes widths within a matrix, so the bits are an average."""
    layers = [module for module in model.modules_dict.values() if isinstance(getattr(module, "q_tensors", None), dict)]
    if not layers:
        return {"kernel": "torch"}
    name, packed = ("exl2", "q_weight") if "q_weight" in layers[0].q_tensors else ("gptq", "qweight")
    stored = sum(32 * layer.q_tensors[packed].numel() for layer in layers)
    weights = sum(layer.in_features * layer.out_features for layer in layers)
    return {"quantization": name, "bits": f"{stored / weights:.3g}", "kernel": f"exllamav2_ext ({name})"}
