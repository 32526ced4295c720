"""ExLlamaV2, through its dynamic or its streaming generator. It loads EXL2 and GPTQ checkpoints."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest import mock

import exllamav2
import torch
from exllamav2.generator import ExLlamaV2Sampler

from pytest_llmperf.backends import checkpoints, hf_tokenizer
from pytest_llmperf.backends.engines.exllamav2 import description, generators
from pytest_llmperf.backends.exllama_jobs import whole_pages
from pytest_llmperf.backends.load_warnings import logged_warnings
from pytest_llmperf.backends.protocol import Reply, Request
from pytest_llmperf.backends.pytorch import devices, memory
from pytest_llmperf.records.errors import InputError, unknown_name
from pytest_llmperf.records.measurement import Setup
from pytest_llmperf.records.model_spec import ModelSpec
from pytest_llmperf.records.samples import Memory
from pytest_llmperf.records.workload import Messages

if "num_experts" not in inspect.get_annotations(exllamav2.ExLlamaV2Config):
    raise InputError("This release of exllamav2 is too old to describe its model. Install 0.0.11 or later.")

# The kernels are captured in CUDA graphs at their 205th call, which changes the speed.
_STEPS_TO_GRAPHS = 210
_ANY_AMOUNT_GIB = 99999
_CACHES = {f"ExLlamaV2Cache{kind}" for kind in ("", "_8bit", "_Q4", "_Q6", "_Q8")} & set(vars(exllamav2))
_OTHER_OPTIONS = {"gpu_split", "cache", "subfolder", "trust_remote_code", *checkpoints.HUB_OPTIONS, *generators.OPTIONS}


def load(spec: ModelSpec) -> "GeneratorEngine":
    index = int(devices.choose(spec.device or "cuda").partition(":")[2])
    checkpoints.read_config(spec)
    cache_class = spec.options.get("cache", "ExLlamaV2Cache")
    if cache_class not in _CACHES:
        raise unknown_name("exllamav2 cache", str(cache_class), _CACHES)
    context = spec.options.get("max_seq_len", spec.context)
    folder = checkpoints.folder(spec)
    with logged_warnings(spec) as warned:
        model = exllamav2.ExLlamaV2(_config(folder, context, spec.options))
        model.load(spec.options.get("gpu_split", [0] * index + [_ANY_AMOUNT_GIB]))
        cache = getattr(exllamav2, cache_class)(model, max_seq_len=model.config.max_seq_len)
        generator = generators.make(model, cache, exllamav2.ExLlamaV2Tokenizer(model.config), spec.options)
    tokenizer = None if spec.tokenizer is None else hf_tokenizer.load(spec)
    return GeneratorEngine(generator, tokenizer, context, warned, owned=True)


def wrap(model: Any, tokenizer: Any) -> "GeneratorEngine":
    """Takes a generator, or a loaded model, which is then given a cache and a generator."""
    native = tokenizer if isinstance(tokenizer, exllamav2.ExLlamaV2Tokenizer) else None
    if isinstance(model, exllamav2.ExLlamaV2):
        if not model.loaded:
            raise InputError("This ExLlamaV2 has no weights yet. Call its load() before wrap().")
        cache = exllamav2.ExLlamaV2Cache(model, max_seq_len=whole_pages(model.config.max_seq_len))
        model = generators.make(model, cache, native or exllamav2.ExLlamaV2Tokenizer(model.config), {})
    return GeneratorEngine(model, None if native else tokenizer)


def _config(folder: Path, context: int, options: Mapping[str, Any]) -> Any:
    config = exllamav2.ExLlamaV2Config()
    config.model_dir = str(folder)
    config.prepare()
    # In 0.3.2 the path through torch's SDPA applies no causal mask. flash-attn and xformers still come first.
    config.no_sdpa = True
    if hasattr(config, "arch_compat_overrides"):
        config.arch_compat_overrides()
    for name in options.keys() - _OTHER_OPTIONS:
        if not hasattr(config, name):
            raise unknown_name("exllamav2 option", name, {*vars(config), *_OTHER_OPTIONS})
        setattr(config, name, options[name])
    config.max_seq_len = whole_pages(context)
    config.max_input_len = min(config.max_input_len, config.max_seq_len)
    return config


class GeneratorEngine:
    """`model` is the generator. `tokenizer` is a transformers tokenizer to use in place of its own."""

    def __init__(
        self,
        generator: Any,
        tokenizer: Any,
        context: int | None = None,
        warned: Sequence[str] = (),
        *,
        owned: bool = False,
    ) -> None:
        self._driver = generators.driver(generator)
        self._config = generator.model.config
        self.model = generator
        self.tokenizer = generator.tokenizer if tokenizer is None else tokenizer
        self.context: int | None = (context or self._driver.context) - self._driver.draft_tokens
        self.vocabulary_size: int = self._config.vocab_size
        self.warmup_tokens = _STEPS_TO_GRAPHS if description.uses_graphs(self._config) else 0
        self._warned = tuple(warned)
        self._owned = owned

    def tokenize(self, text: str | Messages) -> Sequence[int]:
        if self.tokenizer is not self.model.tokenizer:
            return hf_tokenizer.encode(self.tokenizer, text)
        if not isinstance(text, str):
            return hf_tokenizer.encode(self._chat_tokenizer, text)
        return list(self.tokenizer.encode(text, add_bos=self._adds_bos, encode_special_tokens=True)[0].tolist())

    def detokenize(self, ids: Sequence[int]) -> str:
        is_own = self.tokenizer is self.model.tokenizer
        return hf_tokenizer.decode(self._chat_tokenizer if is_own else self.tokenizer, ids)

    def reset(self) -> None:
        self._driver.forget()
        devices.synchronize()

    def generate(self, request: Request, on_step: Callable[[Sequence[int]], None]) -> Reply:
        def on_token(token: int) -> None:
            on_step((token,))
            # The graphs last as long as the model, so later measurements need not wait for them again.
            self.warmup_tokens = max(self.warmup_tokens - 1, 0)

        return Reply(cached_tokens=self._driver.generate(request, self._ends if request.may_stop else [], on_token))

    def force(self, request: Request, tokens: Sequence[int]) -> Sequence[Any]:
        """Both generators take each token from the sampler. So does a draft model, before the model itself."""
        by_step: dict[int, Any] = {}
        sample, (prompt,) = ExLlamaV2Sampler.sample, request.prompts

        def forced(logits: Any, settings: Any, ids: Any, *more: Any, **keywords: Any) -> tuple[Any, ...]:
            step = ids.shape[-1] - len(prompt)
            by_step[step] = logits[0, -1, : self.vocabulary_size].float().cpu().numpy().copy()
            _, *rest = sample(logits, settings, ids, *more, **keywords)
            return torch.tensor([[tokens[min(step, len(tokens) - 1)]]]), *rest

        with mock.patch.object(ExLlamaV2Sampler, "sample", staticmethod(forced)):
            self.generate(Request([prompt], len(tokens), {}), lambda _ids: None)
        return [by_step[step] for step in range(len(tokens))]

    def peak_memory(self, generate: Callable[[], object]) -> Memory | None:
        return memory.peak({"cuda": description.held_bytes(self.model)}, generate)

    def describe(self) -> Setup:
        return description.setup(self.model, self._warned)

    def close(self) -> None:
        if self._owned:
            self.model.model.unload()
        self.model = self.tokenizer = None
        del self._driver
        devices.release()

    @cached_property
    def _adds_bos(self) -> bool:
        return bool(self._saved("tokenizer_config.json").get("add_bos_token"))

    @cached_property
    def _ends(self) -> list[int]:
        ends = self._saved("generation_config.json").get("eos_token_id")
        return list({self.model.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None})

    @cached_property
    def _chat_tokenizer(self) -> Any:
        """exllamav2 applies no chat templates."""
        return hf_tokenizer.load(ModelSpec(self._config.model_dir))

    def _saved(self, name: str) -> dict[str, Any]:
        """Only later releases read these files, and each release must get the same tokens."""
        path = Path(self._config.model_dir, name)
        return json.loads(path.read_bytes()) if path.exists() else {}
