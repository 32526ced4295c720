"""From what the user asked for to a loaded engine."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from pytest_llmperf.backends import detection, random_models, registry
from pytest_llmperf.backends.protocol import Engine, TaskEngine
from pytest_llmperf.backends.pytorch import devices
from pytest_llmperf.machine import process_trees
from pytest_llmperf.records import privacy
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Setup
from pytest_llmperf.records.model_spec import ModelSpec
from pytest_llmperf.records.samples import IN_A_SERVER, Memory

Progress = Callable[[str], None]
_DEFAULT_CONTEXT = 4096


class Cost(NamedTuple):
    """The cost of loading a model or starting a server, without imports."""

    seconds: float
    peak: Memory


class Loader:
    """Remembers which backend each checkpoint chose, since finding out can take a request to the hub."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._loads = 0
        self._choices: dict[tuple[object, ...], detection.DetectedBackend] = {}

    def resolve(self, spec: ModelSpec, needed_context: int = 0) -> ModelSpec:
        """The spec with its backend chosen, and with a context if that engine fixes one at load."""
        if spec.model.startswith("~/"):
            spec = replace(spec, model=str(Path(spec.model).expanduser()))
        if spec.backend is None and _checkpoint(spec) not in self._choices:
            self._choices[_checkpoint(spec)] = detection.choose(spec)
        entry = registry.by_name(spec.backend or self._choices[_checkpoint(spec)].backend)
        context = spec.context
        if context is None and entry.fixes_context:
            # In steps, so that tests with similar workloads share one load.
            context = max(1, -(-needed_context // _DEFAULT_CONTEXT)) * _DEFAULT_CONTEXT
        return replace(spec, backend=entry.name, context=context)

    def load(self, spec: ModelSpec) -> tuple[Engine | TaskEngine, Cost]:
        """`spec` must come from `resolve()`."""
        assert spec.backend is not None
        name, entry = spec.model, registry.by_name(spec.backend)
        if spec.task not in (None, *entry.tasks):
            raise InputError(
                f"The {entry.name} backend cannot {spec.task}. Use backend='transformers', or load the model yourself "
                "and give measure() a function."
            )
        entry.require()
        choice = self._choices.get(_checkpoint(spec))
        why = f", since {choice.why}" if choice and choice.why and choice.backend == entry.name else ""
        self._progress(f"loading {name} with {entry.name}{why}")
        if entry.cuda_only:
            _require_cuda(spec)
        backend = entry.open()
        if spec.device and spec.device.startswith("cuda"):
            devices.require_gpu(spec.device)  # Before gigabytes are written or fetched.
        if name.startswith(random_models.PREFIX):
            if entry.random_format is None:
                raise InputError(f"The {entry.name} backend has no random: models. Name a real model.")
            spec = replace(spec, model=str(random_models.checkpoint(name, entry.random_format, self._progress)))
        # A load reuses what earlier loads set up or freed, so its peak compares only with one from the same position.
        source = f"after {self._loads} other models" + ", with CUDA started" * bool(devices.cuda_in_use())
        self._loads += 1
        own, start = [psutil.Process()], time.perf_counter()
        added, engine = process_trees.most_added(lambda: process_trees.private_bytes(own), lambda: backend.load(spec))
        engine.reset()
        load_s = time.perf_counter() - start
        self._progress(f"loaded {name}{_places(engine.describe())} in {load_s:.1f} s")
        return engine, Cost(load_s, Memory(added, source))

    def serve(self, spec: ModelSpec, command: Sequence[str], ready_s: float) -> tuple[Engine, Cost]:
        backend: Any = registry.by_name("openai").open()
        self._progress(f"starting {' '.join(privacy.of_command(command)[0])}")
        others, start = set(process_trees.of(os.getpid())), time.perf_counter()
        added, engine = process_trees.most_added(
            lambda: process_trees.private_bytes([*set(process_trees.of(os.getpid())) - others]),
            lambda: backend.serve(spec, command, ready_s),
        )
        load_s = time.perf_counter() - start
        self._progress(f"the server is ready after {load_s:.1f} s")
        return engine, Cost(load_s, Memory(added, IN_A_SERVER))


def _checkpoint(spec: ModelSpec) -> tuple[object, ...]:
    return spec.model, spec.revision, spec.file, spec.options.get("subfolder")


def _require_cuda(spec: ModelSpec) -> None:
    if not (spec.device or "cuda").startswith("cuda"):
        raise InputError(f"The {spec.backend} backend runs only on CUDA. Leave out device=, or use another backend.")
    devices.choose(spec.device or "cuda")


def _places(setup: Setup) -> str:
    sizes, total = setup.weight_bytes, sum(setup.weight_bytes.values())
    places = [f"{place} ({size / total:.0%})" if size < total else place for place, size in sizes.items() if size]
    return f" on {' and '.join(places)}" if places else ""
