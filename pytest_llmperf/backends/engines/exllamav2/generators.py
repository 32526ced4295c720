"""Generating with exllamav2's dynamic generator, or with the streaming one, which old releases have too."""

import inspect
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from exllamav2 import attn, generator
from exllamav2.generator import ExLlamaV2Sampler, ExLlamaV2StreamingGenerator

from pytest_llmperf.backends import exllama_jobs
from pytest_llmperf.backends.protocol import Request, not_a_model
from pytest_llmperf.records.errors import InputError, unknown_name

_DYNAMIC: Any = getattr(generator, "ExLlamaV2DynamicGenerator", None)
# The first dynamic generators cannot empty their cache between trials.
_DEFAULT = _DYNAMIC if hasattr(_DYNAMIC, "reset_page_table") else ExLlamaV2StreamingGenerator
OPTIONS = set(inspect.signature(_DEFAULT).parameters) - {"model", "cache", "tokenizer", "max_seq_len", "kwargs"}
_SAMPLING = {
    name for name, value in inspect.getmembers(ExLlamaV2Sampler.Settings()) if name[0] != "_" and not callable(value)
}
_GREEDY = {"temperature": 1.0, "token_repetition_penalty": 1.0, "top_p": 0.0, "top_k": 1}


def make(model: Any, cache: Any, tokenizer: Any, options: Mapping[str, Any]) -> Any:
    paged = getattr(attn, "has_flash_attn_with_paged", False) and not model.config.no_flash_attn
    asked = {"paged": paged, "max_batch_size": 1, **options}
    return _DEFAULT(model, cache, tokenizer, **{name: asked[name] for name in asked.keys() & OPTIONS})


def driver(own: Any) -> "Dynamic | Streaming":
    if isinstance(own, ExLlamaV2StreamingGenerator):
        return Streaming(own)
    if not (_DYNAMIC and isinstance(own, _DYNAMIC)):
        raise not_a_model(own)
    if _DEFAULT is not _DYNAMIC:
        raise InputError("This dynamic generator cannot empty its cache. Wrap its model, or install exllamav2 0.1.5.")
    return Dynamic(own)


class Dynamic:
    def __init__(self, own: Any) -> None:
        self._own = own
        self.context: int = min(own.max_seq_len, own.max_total_tokens)
        self.draft_tokens: int = own.num_draft_tokens

    def forget(self) -> None:
        self._own.clear_queue()
        self._own.reset_page_table()

    def generate(self, request: Request, ends: Sequence[int], on_token: Callable[[int], None]) -> int:
        """Returns the number of tokens that came from the cache."""
        prompt, (seed, settings) = request.only_prompt("exllamav2"), _sampler(request)
        # With no stop conditions, a job runs past the end of text. It stops short by the length of a draft.
        job = generator.ExLlamaV2DynamicJob(
            input_ids=torch.tensor([prompt]),
            max_new_tokens=request.new_tokens + self.draft_tokens,
            gen_settings=settings,
            seed=seed,
            stop_conditions=ends,
        )
        self._own.enqueue(job)
        exllama_jobs.finish(self._own, job, request, on_token)
        return exllama_jobs.cached_tokens(job, request, self._own.page_size, self.draft_tokens)


class Streaming:
    def __init__(self, own: Any) -> None:
        self._own = own
        self.context: int = min(own.model.config.max_seq_len, own.cache.max_seq_len)
        drafts = own.draft_model or getattr(own, "speculative_ngram", False)
        self.draft_tokens: int = own.num_speculative_tokens if drafts else 0

    def forget(self) -> None:
        self._own.cache.current_seq_len = 0

    def generate(self, request: Request, ends: Sequence[int], on_token: Callable[[int], None]) -> int:
        """Returns the number of tokens that came from the cache."""
        ids, (seed, settings) = torch.tensor([request.only_prompt("exllamav2")]), _sampler(request)
        cached: int = min(request.cached_tokens or 0, self._own.cache.current_seq_len)
        # It reuses what the prompt shares with this sequence, less the last token.
        self._own.sequence_ids = ids[:, : cached + 1]
        if seed is not None:
            random.seed(seed)
        self._own.begin_stream(ids, settings)
        for _ in range(request.new_tokens):
            self._own.stream()  # It holds back the same tokens as the dynamic generator.
            on_token(token := self._own.sequence_ids[0, -1].item())
            if token in ends:
                break
        return cached


def _sampler(request: Request) -> tuple[int | None, Any]:
    (seed, asked), settings = request.sampler(), ExLlamaV2Sampler.Settings()
    for name in asked.keys() - _SAMPLING:
        raise unknown_name("exllamav2 keyword in generate:", name, _SAMPLING | {"seed"})
    vars(settings).update(_GREEDY | asked if seed is None else asked)
    return seed, settings
