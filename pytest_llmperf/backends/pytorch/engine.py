"""An engine over transformers' `generate`, which the AWQ and GPTQ libraries also hand their work to."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from pytest_llmperf.backends import hf_tokenizer
from pytest_llmperf.backends.protocol import Reply, Request, not_a_model
from pytest_llmperf.backends.pytorch import description, devices, forcing, memory, quantization, traffic, vision
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Finding, Setup
from pytest_llmperf.records.samples import Memory
from pytest_llmperf.records.workload import Messages

# `generate` takes a cache by the name that it returns it under, which changed in the course of transformers 5.
_CACHE_NAMES = ("past_key_values", "cache")
# What a model keeps between generations: the length of its longest static cache, and in transformers 4 the cache too.
_REMEMBERED = ("_previous_max_cache_length", "_cache")
_NO_CACHE_FROM_OUTSIDE = ("cache_implementation", "prompt_lookup_num_tokens", "assistant_model", "assistant_early_exit")

# The keywords of `generate` that say how logits are computed. The others say what is done with them.
_AFFECTING_LOGITS = (
    "use_cache",
    "cache_implementation",
    "cache_config",
    "compile_config",
    "disable_compile",
    "prefill_chunk_size",
)


class OwnCache(Protocol):
    def size(self) -> int:
        """In bytes."""

    def empty(self) -> None: ...


class GenerateEngine:
    """`model` is the object whose `generate` is timed, and `inner` the transformers model within it.

    `tokenizer` is an object, a spec to load one from when text first needs it, or `None`.
    `settings` and `findings` give what only the backend knows about its engine, and `warnings` what loading logged.
    `own_cache` is a KV cache that the engine made at load, outside its modules' tensors.
    """

    warmup_tokens = 0

    def __init__(
        self,
        backend: str,
        model: Any,
        *,
        inner: Any = None,
        tokenizer: Any = None,
        context: int | None = None,
        settings: Mapping[str, str] | None = None,
        warnings: Sequence[str] = (),
        findings: Iterable[Finding] = (),
        own_cache: OwnCache | None = None,
    ) -> None:
        if not hasattr(model, "generate"):
            raise not_a_model(model)
        self.model = model
        self._backend = backend
        self._inner = model if inner is None else inner
        self._tokenizer = self._source = tokenizer
        self._processor: Any = None
        self._settings = settings or {}
        self._warnings = tuple(warnings)
        self._findings = tuple(findings)
        self._own_cache = own_cache
        self._sampling: Mapping[str, Any] = {}
        self._cache: Any = None
        self._cache_name = _CACHE_NAMES[0]
        self._config = config = getattr(self._inner.config, "text_config", None) or self._inner.config
        self.vocabulary_size: int = config.vocab_size
        self.context: int | None = context or getattr(config, "max_position_embeddings", None)

    @property
    def tokenizer(self) -> Any:
        self._tokenizer = hf_tokenizer.loaded(self._tokenizer)
        return self._tokenizer

    def tokenize(self, text: str | Messages) -> Sequence[int]:
        return hf_tokenizer.encode(self.tokenizer, text)

    def detokenize(self, ids: Sequence[int]) -> str:
        return hf_tokenizer.decode(self._processor or self.tokenizer, ids)

    def process(self, chats: Sequence[Messages]) -> tuple[list[list[int]], Mapping[str, Any]]:
        self._processor = self._processor or vision.processor_of(self._inner, self._source)
        return vision.process(self._processor, chats, self._inner)

    def around_encoder(self, mark: Callable[[], AbstractContextManager[object]]) -> AbstractContextManager[None]:
        return vision.around_encoder(self._inner, mark)

    def reset(self) -> None:
        self._cache = None
        if self._own_cache:
            self._own_cache.empty()
        devices.synchronize()

    def forget(self) -> None:
        for name in _REMEMBERED if self._inner is not None else ():
            vars(self._inner).pop(name, None)
        self._sampling = {}

    def generate(self, request: Request, on_step: Callable[[Sequence[int]], None]) -> Reply:
        pad = self._pad_id()
        device = self._input_device()
        seed, sampling = request.sampler()
        self._sampling = request.sampling
        if (self._setting("num_beams") or 1) > 1:
            raise InputError(
                "A beam search streams no tokens, so it has no time to first token and no decode speed. "
                'Give generate={"num_beams": 1}, or give measure() a function that runs the whole search.'
            )
        if seed is not None:
            torch.manual_seed(seed)
        keeps_cache = request.cached_tokens is not None and self._can_resume()
        wanted = (request.cached_tokens or 0) if keeps_cache and self._can_pad(request.prompts) else 0
        # `generate` encodes all of a prompt's images or none.
        covers_images = not request.pixels or wanted >= vision.after_the_last_image(self._inner, request.prompts[0])
        cache, cached = self._take_cache(wanted * covers_images)
        sampling |= {} if cached else request.pixels or {}
        ids = _padded(request.prompts, pad, after=cached)
        mask = _padded([[1] * len(row) for row in request.prompts], 0, after=cached)
        if keeps_cache:
            sampling |= {"return_dict_in_generate": True, **({self._cache_name: cache} if cached else {})}
        output = self.model.generate(
            input_ids=torch.tensor(ids, device=device),
            attention_mask=torch.tensor(mask, device=device),
            **({} if request.may_stop else {"min_new_tokens": request.new_tokens}),
            max_new_tokens=request.new_tokens,
            streamer=Streamer(on_step),
            **{"pad_token_id": pad, "do_sample": seed is not None, **sampling},
        )
        if keeps_cache:
            self._cache_name = next((name for name in _CACHE_NAMES if name in vars(output)), self._cache_name)
            self._cache = vars(output).get(self._cache_name)
        return Reply(cached_tokens=cached)

    def force(self, request: Request, tokens: Sequence[int]) -> Sequence[Any]:
        ids = torch.tensor(request.prompts, device=self._input_device())
        affecting_logits = {name: value for name, value in request.sampling.items() if name in _AFFECTING_LOGITS}
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pad_token_id": self._pad_id()}
        return forcing.logits_of(self.model.generate, tokens, **inputs, **affecting_logits)

    def peak_memory(self, generate: Callable[[], object]) -> Memory | None:
        peak = memory.peak_of(memory.modules_of(self._inner), generate)
        if peak and self._own_cache:
            return Memory(peak.peak_bytes + self._own_cache.size(), f"{peak.source}, with the fused cache")
        return peak

    def describe(self) -> Setup:
        settings = {**description.settings(self._inner, self._setting), **self._settings}
        return Setup(
            self._backend,
            settings,
            memory.weight_bytes(memory.modules_of(self._inner)),
            self._warnings,
            step_bytes=traffic.step_bytes(self._inner, self._config),
            kv_bytes=traffic.kv_bytes(self._inner, self._config),
            findings=(*self._findings, *quantization.findings(self._inner)),
        )

    def close(self) -> None:
        self.model = self._inner = self._cache = self._own_cache = None
        devices.release()

    def _setting(self, name: str) -> Any:
        """A generation setting of the last request: from `generate=`, or else from the model."""
        config = self._sampling.get("generation_config") or self._inner.generation_config
        return self._sampling.get(name, getattr(config, name, None))

    def _can_resume(self) -> bool:
        """`generate` refuses a cache once it is told which kind to make, and a draft feeds the whole prompt anyway."""
        is_plain = all(self._setting(name) is None for name in _NO_CACHE_FROM_OUTSIDE)
        is_one_each = (self._setting("num_return_sequences") or 1) == 1
        return is_plain and is_one_each and not getattr(self._inner.config, "is_encoder_decoder", False)

    def _can_pad(self, rows: Sequence[Sequence[int]]) -> bool:
        """Mamba's layers fail on a mask with padding that covers cached tokens too."""
        recurrent = set(getattr(self._config, "layer_types", None) or ()) == {"linear_attention"}
        return not recurrent or len(set(map(len, rows))) == 1

    def _take_cache(self, wanted: int) -> tuple[Any, int]:
        """The last request's cache, cut to `wanted` tokens, and its length."""
        cache, self._cache = self._cache, None
        if not wanted or not cache:
            return None, 0
        if isinstance(cache, tuple):  # Before 4.47: keys and values for each layer.
            if cache[0][0].shape[-2] != cache[0][1].shape[-2]:
                return None, 0  # Bloom kept its keys transposed.
            cut = tuple(tuple(tensor[..., :wanted, :] for tensor in layer) for layer in cache)
            return cut, cut[0][0].shape[-2]
        try:
            if (excess := cache.get_seq_length() - wanted) > 0:
                cache.crop(-excess)
            return cache, int(cache.get_seq_length())
        except (AttributeError, NotImplementedError, RuntimeError, ValueError):
            return None, 0  # A sliding window or a recurrent state has forgotten its past.

    def _pad_id(self) -> int:
        config = self._inner.generation_config
        ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        return next((id_ for id_ in (config.pad_token_id, *ends) if id_ is not None and id_ >= 0), 0)

    def _input_device(self) -> Any:
        # With the embeddings offloaded, accelerate's hooks move the input to where it is needed.
        device = self._inner.device
        return "cpu" if device.type == "meta" else device


def _padded(rows: Sequence[Sequence[int]], pad: int, *, after: int) -> list[list[int]]:
    """The rows must end together, and the tokens that are cached must stay where the cache holds them."""
    width = max(map(len, rows))
    return [[*row[:after], *[pad] * (width - len(row)), *row[after:]] for row in rows]


class Streamer:
    """`generate` copies each step's ids to the host before it calls `put`, so the device has finished them."""

    def __init__(self, on_step: Callable[[Sequence[int]], None]) -> None:
        self._on_step = on_step
        self._prompt_seen = False

    def put(self, ids: Any) -> None:
        if not self._prompt_seen:
            self._prompt_seen = True
        elif ids.ndim == 1:
            self._on_step(ids.tolist())
        else:  # Speculative decoding accepts several tokens at once.
            for step in ids.T.tolist():
                self._on_step(step)

    def end(self) -> None:
        """Whisper may start over."""
        self._prompt_seen = False
