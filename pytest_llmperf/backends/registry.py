"""The backends by name. Nothing here imports an engine until it is asked for."""

import importlib
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import cast, get_args

from pytest_llmperf.backends.protocol import Backend, not_a_model
from pytest_llmperf.records.errors import InputError, UnavailableError, unknown_name
from pytest_llmperf.records.model_spec import Task

ENTRY_POINT_GROUP = "pytest_llmperf.backends"


@dataclass(frozen=True)
class Entry:
    """What is known about a backend before its engine is imported. An entry point names one of these."""

    name: str
    module: str
    """The module that has `load` and `wrap`."""
    needs: tuple[str, ...]
    """Import names. The first is the engine, whose objects `wrap()` takes."""
    install: str
    random_format: str | None = None
    """How `random:` models are written for it: "dense", "awq", "gptq", "exl2", "exl3" or "gguf"."""
    fixes_context: bool = False
    """The engine sets aside room for the whole context when it loads."""
    cuda_only: bool = False
    """Without a GPU, the engine cannot even be imported."""
    tasks: tuple[Task, ...] = ("generate",)

    @property
    def missing(self) -> str | None:
        """The first of its needs that is not installed."""
        return next((name for name in self.needs if importlib.util.find_spec(name) is None), None)

    def require(self) -> None:
        if missing := self.missing:
            raise UnavailableError(f"The {self.name} backend needs {missing}. Install it with: {self.install}")

    def open(self) -> Backend:
        """A missing engine is a skip. One that is installed but broken raises its own error."""
        self.require()
        return cast(Backend, importlib.import_module(self.module))


_BUILT_IN = (
    Entry(
        "transformers",
        "pytest_llmperf.backends.engines.transformers",
        needs=("transformers", "torch"),
        install="pip install transformers torch accelerate",
        random_format="dense",
        tasks=get_args(Task),
    ),
    Entry(
        "sentence-transformers",
        "pytest_llmperf.backends.engines.sentence_transformers",
        needs=("sentence_transformers",),
        install="pip install sentence-transformers",
        tasks=("embed", "rerank"),
    ),
    Entry(
        "autoawq",
        "pytest_llmperf.backends.engines.autoawq",
        needs=("awq",),
        install="pip install autoawq transformers==4.51.3",
        random_format="awq",
        fixes_context=True,
    ),
    Entry(
        "auto-gptq",
        "pytest_llmperf.backends.engines.auto_gptq",
        needs=("auto_gptq",),
        install="pip install auto-gptq transformers==4.51.3 peft==0.17.1",
        random_format="gptq",
    ),
    Entry(
        "gptqmodel",
        "pytest_llmperf.backends.engines.gptqmodel",
        needs=("gptqmodel",),
        install="pip install gptqmodel",
        random_format="gptq",
    ),
    Entry(
        "llama-cpp",
        "pytest_llmperf.backends.engines.llama_cpp",
        needs=("llama_cpp",),
        install="pip install llama-cpp-python gguf",
        random_format="gguf",
        fixes_context=True,
    ),
    Entry(
        "exllamav2",
        "pytest_llmperf.backends.engines.exllamav2",
        needs=("exllamav2", "tokenizers"),
        install="pip install exllamav2 transformers",
        random_format="exl2",
        fixes_context=True,
        cuda_only=True,
    ),
    Entry(
        "exllamav3",
        "pytest_llmperf.backends.engines.exllamav3",
        needs=("exllamav3", "transformers"),
        install="pip install exllamav3 transformers",
        random_format="exl3",
        fixes_context=True,
        cuda_only=True,
    ),
    Entry(
        "openai",
        "pytest_llmperf.backends.engines.openai",
        needs=("httpx", "httpx_sse"),
        install="pip install aiohttp httpx httpx-sse",
    ),
)


def by_name(name: str) -> Entry:
    for entry in _BUILT_IN:
        if entry.name == name:
            return entry
    points = metadata.entry_points(group=ENTRY_POINT_GROUP)
    if name not in points.names:
        raise unknown_name("backend", name, {*points.names, *(entry.name for entry in _BUILT_IN)})
    return _plugged_in(points[name])


def for_object(model: object) -> Entry:
    """The backend for a user's own model: by the package of its class, or by its having `generate`."""
    for base in type(model).__mro__:
        package = base.__module__.partition(".")[0]
        for entry in _entries():
            if entry.needs[:1] == (package,):
                return entry
    # PEFT and torch.compile wrap a transformers model in a class of their own.
    if hasattr(model, "generate") and hasattr(model, "generation_config"):
        return by_name("transformers")
    raise not_a_model(model)


def _entries() -> Iterator[Entry]:
    yield from _BUILT_IN
    yield from map(_plugged_in, metadata.entry_points(group=ENTRY_POINT_GROUP))


def _plugged_in(point: metadata.EntryPoint) -> Entry:
    entry = point.load()
    if not isinstance(entry, Entry) or entry.name != point.name:
        raise InputError(
            f"The entry point '{point.name} = {point.value}' must name a pytest_llmperf.backends.Entry whose name "
            f"is {point.name!r}. Correct it, or uninstall the package that declares it."
        )
    return entry
