"""Each backend on each device that it runs on, and what the tests here do with an engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pytest

from pytest_llmperf.backends import Engine, ModelSpec, Request

TINY = "random:llama-tiny"
PROMPT = list(range(400, 440))
ONE_THREAD = {"n_threads": 1, "n_threads_batch": 1}


@dataclass(frozen=True)
class Case:
    backend: str
    device: str
    options: Mapping[str, Any] = field(default_factory=dict)

    def spec(self, model: object = TINY, *, options: Mapping[str, Any] | None = None, **more: Any) -> ModelSpec:
        return ModelSpec(str(model), self.backend, self.device, options={**self.options, **(options or {})}, **more)

    def param(self) -> Any:
        marks = [pytest.mark.engine(self.backend), *([pytest.mark.gpu] if self.device == "cuda" else [])]
        return pytest.param(self, id=f"{self.backend}-{self.device}", marks=marks)


CASES = [
    Case("transformers", "cpu"),
    Case("transformers", "cuda"),
    Case("autoawq", "cpu", {"fuse_layers": False}),
    Case("autoawq", "cuda", {"fuse_layers": False}),
    Case("auto-gptq", "cpu"),
    Case("auto-gptq", "cuda"),
    Case("gptqmodel", "cpu"),
    # Left to itself, it downloads and compiles a kernel for minutes.
    Case("gptqmodel", "cuda", {"backend": "gptq_triton"}),
    Case("llama-cpp", "cpu", ONE_THREAD),
    Case("llama-cpp", "cuda", ONE_THREAD),
    Case("exllamav2", "cuda"),
    Case("exllamav3", "cuda"),
]


def params(*backends: str, device: str | None = None) -> list[Any]:
    """With no names, every backend."""
    chosen = [case for case in CASES if case.backend in backends or not backends]
    return [case.param() for case in chosen if device in (None, case.device)]


def generate_batch(engine: Engine, prompts: list[list[int]], new_tokens: int = 6, **sampling: Any) -> list[list[int]]:
    steps: list[Any] = []
    engine.reset()
    engine.generate(Request(prompts, new_tokens, sampling), steps.append)
    return [list(row) for row in zip(*steps, strict=True)]


def generate(engine: Engine, prompt: list[int] = PROMPT, new_tokens: int = 6, **sampling: Any) -> list[int]:
    return generate_batch(engine, [prompt], new_tokens, **sampling)[0]
