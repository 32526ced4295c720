"""llama-cpp-python, through `Llama.generate`, which yields token ids and does not stop at the end of text."""

import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cached_property
from itertools import islice
from typing import Any

import llama_cpp

from pytest_llmperf.backends import checkpoints, hf_tokenizer
from pytest_llmperf.backends.engines.llama_cpp import description, load_log, releases
from pytest_llmperf.backends.load_warnings import logged_warnings
from pytest_llmperf.backends.protocol import Reply, Request, not_a_model
from pytest_llmperf.backends.pytorch import devices
from pytest_llmperf.records.errors import InputError, InvalidMeasurementError, unknown_name
from pytest_llmperf.records.measurement import Setup
from pytest_llmperf.records.model_spec import ModelSpec
from pytest_llmperf.records.samples import Memory
from pytest_llmperf.records.scrubbing import scrub
from pytest_llmperf.records.workload import Messages

_OPTIONS = set(inspect.signature(llama_cpp.Llama).parameters) - {"model_path", "kwargs"}
_SAMPLING = set(inspect.signature(llama_cpp.Llama.generate).parameters) - {"self", "tokens", "reset"}
_ON_ONE_GPU = 0  # llama_split_mode
_NO_ROOM = re.compile(r"out of memory|(failed|unable) to allocate")


def load(spec: ModelSpec) -> "LlamaEngine":
    options = {"n_ctx": spec.context, "verbose": False, **_placement(spec)}
    for name, value in spec.options.items():
        if name in _OPTIONS:
            options[name] = value
        elif name not in (*checkpoints.HUB_OPTIONS, "trust_remote_code"):
            raise unknown_name("llama-cpp option", name, _OPTIONS)  # Llama would ignore it.
    if options["n_gpu_layers"] != 0:
        _require_gpu_build()
    path = checkpoints.gguf_file(spec)
    with logged_warnings(spec) as warned, load_log.listen() as log:
        try:
            model = llama_cpp.Llama(str(path), **options)
        except (ValueError, AssertionError) as error:  # It says only that loading failed. The reason is in the log.
            cause = scrub(next(iter(log.errors()), str(error)))
            if _NO_ROOM.search(" ".join(log.errors())):
                raise MemoryError(f"llama.cpp ran out of memory ({cause}). Lower context= or n_gpu_layers.") from None
            raise InputError(f"llama.cpp cannot load {path} ({cause}). Check the file and options=.") from None
        warned += log.warnings()
    # llama.cpp rounds the context up.
    context = min(options["n_ctx"] or model.n_ctx(), model.n_ctx())
    return LlamaEngine(model, None if spec.tokenizer is None else hf_tokenizer.load(spec), context, log, warned)


def wrap(model: Any, tokenizer: Any) -> "LlamaEngine":
    if not isinstance(model, llama_cpp.Llama):
        raise not_a_model(model)
    if model.model_params.n_gpu_layers != 0:
        _require_gpu_build()
    return LlamaEngine(model, tokenizer, model.n_ctx())


def _placement(spec: ModelSpec) -> dict[str, Any]:
    """As on the other backends: the device that was asked for, else the GPU if this build has one."""
    if spec.device == "cpu":
        # A GPU build would still send the prompt's large products to the GPU.
        return {"n_gpu_layers": 0, "op_offload": False}
    if spec.device is None:
        return {"n_gpu_layers": -1 if releases.supports_gpu() else 0}
    if "tensor_split" in spec.options:
        return {"n_gpu_layers": -1}
    index = int(spec.device.partition(":")[2] or 0)
    return {"n_gpu_layers": -1, "main_gpu": index, "split_mode": _ON_ONE_GPU}


def _require_gpu_build() -> None:
    if not releases.supports_gpu():
        raise InvalidMeasurementError(
            "cpu_fallback",
            "GPU layers were asked for, but this build of llama-cpp-python can use no GPU and would run on the CPU. "
            'Get a CUDA build with: CMAKE_ARGS="-DGGML_CUDA=on" pip install --force-reinstall --no-cache-dir '
            "--no-deps llama-cpp-python",
        )


class LlamaEngine:
    """`tokenizer` is a transformers tokenizer to use in place of the GGUF's. A wrapped model has no `log`."""

    warmup_tokens = 0

    def __init__(
        self, model: Any, tokenizer: Any, context: int, log: load_log.Log | None = None, warned: Sequence[str] = ()
    ) -> None:
        self.model = model
        self.context: int | None = context
        self.vocabulary_size: int = model.n_vocab()
        self._tokenizer = tokenizer
        self._log = log
        self._warned = tuple(warned)

    @property
    def tokenizer(self) -> Any:
        return self.model.tokenizer() if self._tokenizer is None else self._tokenizer

    def tokenize(self, text: str | Messages) -> Sequence[int]:
        if self._tokenizer is not None:
            return hf_tokenizer.encode(self._tokenizer, text)
        # A chat template writes the first token itself.
        prompt = text if isinstance(text, str) else self._chat_formatter(list(text))
        return list(self.model.tokenize(prompt.encode(errors="replace"), add_bos=isinstance(text, str), special=True))

    def detokenize(self, ids: Sequence[int]) -> str:
        if self._tokenizer is not None:
            return hf_tokenizer.decode(self._tokenizer, ids)
        return str(self.model.detokenize(list(ids)).decode(errors="replace"))

    def reset(self) -> None:
        # A cache from set_cache() needs no emptying: only create_completion() reads it.
        self.model.reset()
        releases.synchronize(self.model.ctx)

    def generate(self, request: Request, on_step: Callable[[Sequence[int]], None]) -> Reply:
        prompt = request.only_prompt("llama-cpp")
        seed, sampling = request.sampler()
        if seed is None:
            sampling["temp"] = 0.0
        elif "temperature" in sampling:
            sampling["temp"] = sampling.pop("temperature")
        for name in sampling.keys() - _SAMPLING:
            raise unknown_name("llama-cpp keyword in generate:", name, _SAMPLING | {"temperature", "seed"})
        users_seed = getattr(self.model, "_seed", None)
        if seed is not None:
            self.model.set_seed(seed)
        releases.reset_counters(self.model.ctx)
        cached = 0
        try:
            with closing(self.model.generate(prompt, **sampling)) as tokens:
                for step, token in enumerate(islice(tokens, request.new_tokens)):
                    on_step((token,))
                    if step == 0:
                        cached = self._count_cached(len(prompt), request.cached_tokens or 0)
                    if request.may_stop and releases.ends_text(self.model, token):
                        break
        finally:
            if users_seed is not None:
                self.model.set_seed(users_seed)
        return Reply(cached_tokens=cached)

    def force(self, request: Request, tokens: Sequence[int]) -> Sequence[Any]:
        """`Llama.generate` decodes with the same calls."""
        logits = []
        for ids in (request.only_prompt("llama-cpp"), *([token] for token in tokens[:-1])):
            self.model.eval(ids)
            logits.append(releases.last_logits(self.model))
        return logits

    def peak_memory(self, generate: Callable[[], object]) -> Memory | None:
        """llama.cpp sets its buffers aside when it loads, so no generation is needed."""
        return description.memory(self.model, self._log)

    def describe(self) -> Setup:
        weights = description.weight_bytes(self.model, self._log)
        settings = description.settings(self.model, self._log)
        return Setup("llama-cpp", settings, weights, self._warned, *description.traffic(self.model, self._log))

    def close(self) -> None:
        # Llama frees itself with its last reference. Closing it under a test that still holds it would crash.
        self.model = None
        devices.release()

    @cached_property
    def _chat_formatter(self) -> Callable[[list[Any]], str]:
        template = releases.metadata(self.model).get("tokenizer.chat_template")
        if not template:
            raise hf_tokenizer.no_chat_template()
        bos, eos = (
            self.model._model.token_get_text(id_) if id_ >= 0 else ""
            for id_ in (self.model.token_bos(), self.model.token_eos())
        )
        return releases.chat_formatter(template, eos_token=eos, bos_token=bos)

    def _count_cached(self, prompt_tokens: int, allowed: int) -> int:
        # A token that is evaluated on its own counts as decoded, even if it ends the prompt.
        counters = releases.counters(self.model.ctx)
        if counters.n_p_eval + counters.n_eval < prompt_tokens - allowed:
            raise InvalidMeasurementError(
                "cache_hit",
                f"llama.cpp evaluated {counters.n_p_eval} of the {prompt_tokens} prompt tokens, and took the rest "
                "from its cache. Make sure that nothing else uses this model while it is measured.",
            )
        return int(min(max(prompt_tokens - counters.n_p_eval, 0), allowed))
