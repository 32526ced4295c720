"""From the arguments of `measure()`, `sweep()` and `compare()` to something that can be declared and timed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_llmperf.backends import spanning
from pytest_llmperf.backends.pool import Slot
from pytest_llmperf.backends.protocol import Engine
from pytest_llmperf.machine import lanes
from pytest_llmperf.measure import declaration
from pytest_llmperf.measure.callable_subject import DESCRIBING_KEYWORDS, CallableSubject
from pytest_llmperf.measure.model_subject import ModelSubject
from pytest_llmperf.measure.subject import Subject
from pytest_llmperf.measure.sweep import at_depth
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.model_spec import LOAD_KEYWORDS, ModelSpec
from pytest_llmperf.records.workload import WORKLOAD_KEYWORDS, Workload
from pytest_llmperf.runner.metering import keywords
from pytest_llmperf.runner.metering.bench import Bench
from pytest_llmperf.runner.public.model import Model, parts

__tracebackhide__ = True


@dataclass(frozen=True)
class CallableTarget:
    declared: dict[str, Any]
    function: Callable[[], Any]
    described: Mapping[str, Any]
    slot = None

    def subject(self) -> Subject:
        return CallableSubject(self.function, self.described)

    def to_count(self, _timed: Measurement) -> Subject:
        return self.subject()


@dataclass(frozen=True)
class ModelTarget:
    declared: dict[str, Any]
    name: str
    slot: Slot
    workload: Workload
    bench: Bench

    def engine(self) -> Engine:
        engine = self.bench.pool.engine(self.slot)
        if self.bench.settings.machine is None and engine.describe().server == "remote":
            raise InputError(
                "This server runs on another machine, so our own hardware cannot key its baseline. "
                "Name that machine with --llmperf-machine=NAME."
            )
        return engine

    def subject(self) -> Subject:
        return ModelSubject(self.name, self.engine(), self.workload, self.bench.met)

    def to_count(self, timed: Measurement) -> Subject:
        """A sweep is counted at its deepest point, where a cost of depth is largest."""
        if not timed.is_sweep:
            return self.subject()
        deepest = at_depth(timed.processes[-1].prompt_tokens or 0, self.workload.new_tokens, warm=True)
        return ModelSubject(self.name, self.engine(), deepest, self.bench.met)


Target = CallableTarget | ModelTarget


def resolve(target: object, given: Mapping[str, Any], marker: Mapping[str, Any], bench: Bench) -> Target:
    """The marker's workload is a default for models. A callable brings its own."""
    root = Path(bench.settings.root)
    if not _is_model(target):
        function = _as_callable(target)
        _require_pinned(marker)
        described = keywords.select(keywords.merge(given), WORKLOAD_KEYWORDS)
        return CallableTarget(declaration.of_callable(described, root), function, described)
    workload = Workload.from_keywords(keywords.merge(given, marker))
    name, slot, spec = _model(target, marker, workload, bench)
    return ModelTarget(declaration.of_model(spec, workload, root), name, slot, workload, bench)


def resolve_sweep(
    target: object, depths: Sequence[int], new_tokens: int, marker: Mapping[str, Any], bench: Bench
) -> ModelTarget:
    if not _is_model(target):
        _as_callable(target)
        raise InputError("sweep() cannot set the depth of a callable. Give it a loaded or wrapped model.")
    workload = at_depth(depths[-1], new_tokens)
    name, slot, spec = _model(target, marker, workload, bench)
    return ModelTarget(
        declaration.of_sweep(spec, workload, depths, Path(bench.settings.root)), name, slot, workload, bench
    )


def resolve_sides(
    sides: object, given: Mapping[str, Any], marker: Mapping[str, Any], bench: Bench
) -> dict[str, Target]:
    """Beside a model, a callable gets only the keywords that describe its work."""
    if not (isinstance(sides, Mapping) and len(sides) > 1 and all(isinstance(each, str) and each for each in sides)):
        raise InputError('compare() takes two or more targets by name, such as {"old": old_model, "new": new_model}.')
    for_callables = keywords.select(given, DESCRIBING_KEYWORDS) if any(map(_is_model, sides.values())) else given
    return {
        label: resolve(target, given if _is_model(target) else for_callables, marker, bench)
        for label, target in sides.items()
    }


def _is_model(target: object) -> bool:
    return target is None or isinstance(target, Model)


def _model(
    target: object, marker: Mapping[str, Any], workload: Workload, bench: Bench
) -> tuple[str, Slot, ModelSpec | None]:
    if isinstance(target, Model):
        slot, spec = parts(target)
        if spec is None:
            _require_pinned(marker)
        return spec.model if spec else "the wrapped model", slot, spec
    if "model" not in marker:
        raise InputError(
            "There is nothing to measure. Name a model in @pytest.mark.llmperf(model=...), or give measure() a "
            "loaded model or a callable."
        )
    spec = ModelSpec.from_keywords(**keywords.select(marker, LOAD_KEYWORDS))
    return spec.model, bench.pool.load(spec, workload.likely_length), spec


def _require_pinned(marker: Mapping[str, Any]) -> None:
    """Only the user knows where their own code runs, so it shares a machine of several GPUs only if they say so."""
    lanes.require(marker.get("device") in spanning.FIRST_GPU)


def _as_callable(target: object) -> Callable[[], Any]:
    if isinstance(target, str | Path):
        raise InputError("measure() takes a loaded model, not its name. Pass llmperf_models.load(name).")
    if hasattr(target, "generate"):
        raise InputError(f"To measure this {type(target).__name__}, pass llmperf_models.wrap(model, tokenizer).")
    if not callable(target):
        raise InputError(
            f"measure() cannot repeat a {type(target).__name__}. Pass a callable that starts the work anew, "
            "such as lambda: app.stream(question)."
        )
    return target
