"""ExLlamaV3, through its generator. It loads EXL3 checkpoints."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import exllamav3
import torch

from pytest_llmperf.backends import checkpoints, exllama_jobs, hf_tokenizer
from pytest_llmperf.backends.load_warnings import logged_warnings
from pytest_llmperf.backends.protocol import Reply, Request, not_a_model
from pytest_llmperf.backends.pytorch import devices, memory
from pytest_llmperf.records.errors import unknown_name
from pytest_llmperf.records.measurement import Setup
from pytest_llmperf.records.model_spec import ModelSpec
from pytest_llmperf.records.samples import Memory
from pytest_llmperf.records.workload import Messages

_OF_LOADING = set(inspect.signature(exllamav3.Model.load_gen).parameters) - {"self", "generator"}
_OF_THE_GENERATOR = set(inspect.signature(exllamav3.Generator).parameters) - {"model", "cache", "tokenizer", "kwargs"}
_OF_THE_CACHE = {"k_bits", "v_bits"}
_OPTIONS = {*_OF_LOADING, *_OF_THE_GENERATOR, *_OF_THE_CACHE, "subfolder", "trust_remote_code"}
_SPLITTING = {"reserve_per_device", "use_per_device", "tensor_p"}
_SAMPLING = set(inspect.signature(exllamav3.ComboSampler).parameters)


def load(spec: ModelSpec) -> "GeneratorEngine":
    device = devices.choose(spec.device or "cuda")
    checkpoints.read_config(spec)
    for name in spec.options.keys() - _OPTIONS - set(checkpoints.HUB_OPTIONS):
        raise unknown_name("exllamav3 option", name, _OPTIONS)
    options = {"max_batch_size": 1, "device": None if _SPLITTING & spec.options.keys() else device, **spec.options}
    bits, context = _among(options, _OF_THE_CACHE), spec.context
    assert context is not None
    with logged_warnings(spec) as warned:
        config = exllamav3.Config.from_directory(str(checkpoints.folder(spec)))
        model = exllamav3.Model.from_config(config)
        layer = exllamav3.CacheLayer_quant if bits else exllamav3.CacheLayer_fp16
        # The generator leaves the last position free, and reuses a partly filled page by copying it to a spare one.
        size = exllama_jobs.whole_pages(context + 1) + exllama_jobs.PAGE
        cache = exllamav3.Cache(model, size, layer, max_batch_size=1, **bits)
        model.load(**_among(options, _OF_LOADING))
        tokenizer = exllamav3.Tokenizer.from_config(config)
        generator = exllamav3.Generator(model, cache, tokenizer, **_among(options, _OF_THE_GENERATOR))
    return GeneratorEngine(generator, spec, context, warned, owned=True)


def wrap(model: Any, tokenizer: Any) -> "GeneratorEngine":
    """Takes a generator, since a model gets its cache before it loads."""
    if not isinstance(model, exllamav3.Generator):
        raise not_a_model(model)
    is_saved = tokenizer is None or isinstance(tokenizer, exllamav3.Tokenizer)
    tokenizer = ModelSpec(model.model.config.directory) if is_saved else tokenizer
    return GeneratorEngine(model, tokenizer, model.max_total_tokens - 1)


def _among(options: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: options[name] for name in names & options.keys()}


class GeneratorEngine:
    """`model` is the generator. Text goes through a transformers tokenizer, as in the engine's own chats."""

    warmup_tokens = 0

    def __init__(
        self, generator: Any, tokenizer: Any, context: int, warned: Sequence[str] = (), *, owned: bool = False
    ) -> None:
        self.model = generator
        self.context: int | None = context - generator.max_draft_tokens
        self.vocabulary_size: int = generator.model.config.vocab_size
        self._tokenizer, self._warned, self._owned = tokenizer, tuple(warned), owned

    @cached_property
    def tokenizer(self) -> Any:
        return hf_tokenizer.loaded(self._tokenizer)

    def tokenize(self, text: str | Messages) -> Sequence[int]:
        return hf_tokenizer.encode(self.tokenizer, text)

    def detokenize(self, ids: Sequence[int]) -> str:
        return hf_tokenizer.decode(self.tokenizer, ids)

    def reset(self) -> None:
        self.model.clear_queue()
        self.model.pagetable.reset_page_table()
        devices.synchronize()

    def generate(self, request: Request, on_step: Callable[[Sequence[int]], None]) -> Reply:
        job = self._enqueue(request)
        exllama_jobs.finish(self.model, job, request, lambda token: on_step((token,)))
        return Reply(exllama_jobs.cached_tokens(job, request, exllama_jobs.PAGE, self.model.max_draft_tokens))

    def force(self, request: Request, tokens: Sequence[int]) -> Sequence[Any]:
        job = self._enqueue(Request(request.prompts, len(tokens), {}), return_logits=True)
        job.constrain_output_now(torch.tensor([tokens]))
        results = exllama_jobs.finish(self.model, job, request, lambda _token: None)
        logits = torch.cat([each["logits"][0].cpu() for each in results if "logits" in each])
        return list(logits[:, : self.vocabulary_size].float().numpy())

    def peak_memory(self, generate: Callable[[], object]) -> Memory | None:
        """The cache is set aside at load."""
        cache_bytes = sum(each.nbytes for each in self.model.cache.get_all_tensors() if each.is_cuda)
        on_gpus = sum(size for place, size in self._weight_bytes.items() if place != "cpu")
        return memory.peak({"cuda": on_gpus + cache_bytes}, generate)

    def describe(self) -> Setup:
        model, cache = self.model.model, self.model.cache
        layers = [each for each in model if getattr(each, "quant_type", None) == "exl3"]
        places = " and ".join(sorted({str(each.device) for each in cache.get_all_tensors()}))
        settings = {
            "kernel": "exllamav3_ext" if layers else "torch",
            "dtype": "float16",
            "attention": "paged",
            "kv_cache": f"{cache.layer_type.__name__} on {places}",
            "threads": str(torch.get_num_threads()),
            "build": f"torch {torch.__version__}",
        }
        if layers:
            bits = sum(each.inner.K * each.weights_numel() for each in layers)
            settings |= {"quantization": "exl3", "bits": f"{bits / sum(each.weights_numel() for each in layers):.3g}"}
        # Where a step reads only some experts, or a window of the cache, the bytes that it reads are unknown.
        is_dense = not any(getattr(each, "num_experts", 0) or getattr(each, "sliding_window", -1) > 0 for each in model)
        step_bytes = sum(self._weight_bytes.values()) if is_dense else None
        kv_bytes = sum(each.nbytes for each in cache.get_all_tensors()) // cache.max_num_tokens if is_dense else None
        return Setup("exllamav3", settings, self._weight_bytes, self._warned, step_bytes, kv_bytes)

    def close(self) -> None:
        if self._owned:
            self.model.close()
            self.model.model.unload()
        self.model = None
        devices.release()

    @cached_property
    def _weight_bytes(self) -> dict[str, int]:
        """The engine keeps the input embeddings on the CPU, so they are not counted as offloaded."""
        places: Counter[str] = Counter()
        for module in self.model.model:
            if not isinstance(module, exllamav3.modules.Embedding):
                for tensor in module.get_tensors().values():
                    places[str(tensor.device)] += tensor.nbytes
        return dict(places)

    def _enqueue(self, request: Request, **more: Any) -> Any:
        prompt, (seed, sampling) = request.only_prompt("exllamav3"), request.sampler()
        for name in sampling.keys() - _SAMPLING:
            raise unknown_name("exllamav3 keyword in generate:", name, _SAMPLING | {"seed"})
        job = exllamav3.Job(
            torch.tensor([prompt]),
            request.new_tokens,
            sampler=exllamav3.ComboSampler(**sampling | ({"temperature": 0} if seed is None else {})),
            seed=seed,
            stop_conditions=self.model.model.config.eos_token_id_list if request.may_stop else None,
            **more,
        )
        self.model.enqueue(job)
        return job
