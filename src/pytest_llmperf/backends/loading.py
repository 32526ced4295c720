"""From what the user asked for to a loaded engine."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pytest_llmperf.backends import random_models, registry
from pytest_llmperf.backends.protocol import Engine
from pytest_llmperf.records.model_spec import ModelSpec

Progress = Callable[[str], None]
_DEFAULT_CONTEXT = 4096


def resolve(spec: ModelSpec, needed_context: int = 0) -> ModelSpec:
    """The spec with its backend chosen, and with a context if that engine fixes one at load."""
    entry = registry.by_name(spec.backend or "transformers")
    context = spec.context
    if context is None and entry.fixes_context:
        # In steps, so that tests with similar workloads share one load.
        context = max(1, -(-needed_context // _DEFAULT_CONTEXT)) * _DEFAULT_CONTEXT
    model = str(Path(spec.model).expanduser()) if spec.model.startswith("~/") else spec.model
    return replace(spec, model=model, backend=entry.name, context=context)


def load(spec: ModelSpec, progress: Progress) -> tuple[Engine, float]:
    """The engine for a resolved spec, and the seconds that loading took, imports aside."""
    assert spec.backend is not None
    entry = registry.by_name(spec.backend)
    progress(f"loading {spec.model} with {entry.name}")
    backend = entry.open()
    if spec.model.startswith(random_models.PREFIX):
        spec = replace(spec, model=str(random_models.checkpoint(spec.model, entry.random_format, progress)))
    start = time.perf_counter()
    engine = backend.load(spec)
    engine.reset()
    return engine, time.perf_counter() - start
