"""An engine over transformers' `generate`, which the AWQ and GPTQ libraries also hand their work to."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers

from pytest_llmperf.backends.checkpoints import hub_arguments
from pytest_llmperf.backends.protocol import SEED, Request
from pytest_llmperf.backends.pytorch import description, devices, memory
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Setup
from pytest_llmperf.records.model_spec import ModelSpec
from pytest_llmperf.records.samples import Memory
from pytest_llmperf.records.workload import Messages


class GenerateEngine:
    """`model` is the object whose `generate` is timed, and `inner` the transformers model within it.

    `tokenizer` is an object, a spec to load one from when text first needs it, or `None`.
    `settings` gives what only the backend knows about its engine.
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
    ) -> None:
        self.model = model
        self._backend = backend
        self._inner = model if inner is None else inner
        self._tokenizer = tokenizer
        self._settings = settings or {}
        config = getattr(self._inner.config, "text_config", None) or self._inner.config
        self.vocabulary_size: int = config.vocab_size
        self.context: int | None = context or getattr(config, "max_position_embeddings", None)

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise InputError("Text needs a tokenizer. Pass one to wrap(), or give prompt_tokens= instead.")
        if isinstance(self._tokenizer, ModelSpec):
            self._tokenizer = _load_tokenizer(self._tokenizer)
        return self._tokenizer

    def tokenize(self, text: str | Messages) -> Sequence[int]:
        if isinstance(text, str):
            return list(self.tokenizer(text)["input_ids"])
        if not getattr(self.tokenizer, "chat_template", None):
            raise InputError("This model's tokenizer has no chat template. Give prompt= instead of messages=.")
        rendered = self.tokenizer.apply_chat_template(list(text), tokenize=False, add_generation_prompt=True)
        return list(self.tokenizer(rendered, add_special_tokens=False)["input_ids"])

    def reset(self) -> None:
        devices.synchronize()

    def generate(self, request: Request, on_step: Callable[[Sequence[int]], None]) -> None:
        pad = self._pad_id()
        width = max(map(len, request.prompts))
        ids = [[pad] * (width - len(row)) + list(row) for row in request.prompts]
        mask = [[0] * (width - len(row)) + [1] * len(row) for row in request.prompts]
        device = self._input_device()
        self.model.generate(
            input_ids=torch.tensor(ids, device=device),
            attention_mask=torch.tensor(mask, device=device),
            min_new_tokens=request.new_tokens,
            max_new_tokens=request.new_tokens,
            streamer=_Streamer(on_step),
            **{"pad_token_id": pad, **_sampling(request.sampling)},
        )

    def peak_memory(self, generate: Callable[[], object]) -> Memory | None:
        return memory.peak(memory.weight_bytes(self._inner.modules()), generate)

    def describe(self) -> Setup:
        settings = {**description.settings(self._inner), **self._settings}
        return Setup(self._backend, settings, memory.weight_bytes(self._inner.modules()))

    def close(self) -> None:
        self.model = self._inner = None
        devices.release()

    def _pad_id(self) -> int:
        config = self._inner.generation_config
        ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        return next((id_ for id_ in (config.pad_token_id, *ends) if id_ is not None and id_ >= 0), 0)

    def _input_device(self) -> Any:
        # With the embeddings offloaded, accelerate's hooks move the input to where it is needed.
        device = self._inner.device
        return "cpu" if device.type == "meta" else device


class _Streamer:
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
        """Part of the streamer interface."""


def _sampling(asked: Mapping[str, Any]) -> dict[str, Any]:
    arguments = dict(asked)
    seed = arguments.pop("seed", SEED)
    if arguments.get("temperature") == 0:
        del arguments["temperature"]
        arguments["do_sample"] = False
    if arguments.setdefault("do_sample", any(name in arguments for name in ("temperature", "top_k", "top_p"))):
        torch.manual_seed(seed)
    return arguments


def _load_tokenizer(spec: ModelSpec) -> Any:
    if spec.tokenizer is not None and not isinstance(spec.tokenizer, str):
        return spec.tokenizer
    source, arguments = spec.tokenizer or spec.model, hub_arguments(spec)
    if spec.tokenizer:
        del arguments["revision"]
    trusted = spec.options.get("trust_remote_code", False)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=trusted, **arguments)
    except (OSError, ValueError, TypeError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise InputError(f"No tokenizer could be loaded from {source!r} ({cause}). Name one with tokenizer=.") from None
    return tokenizer
