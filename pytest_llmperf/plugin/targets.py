"""From the arguments of `measure()`, `sweep()` and `compare()` to something that can be declared and timed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pytest_llmperf.backends import spanning
from pytest_llmperf.backends.pool import Pool, Slot
from pytest_llmperf.backends.protocol import Engine
from pytest_llmperf.machine import gpu_worker
from pytest_llmperf.measure import declaration
from pytest_llmperf.measure.callable_subject import DESCRIBING_KEYWORDS, CallableSubject
from pytest_llmperf.measure.kinds.stream import StreamKind
from pytest_llmperf.measure.kinds.sweep import SweepKind, at_depth
from pytest_llmperf.measure.lengths import LengthsMet
from pytest_llmperf.measure.model_subject import ModelSubject
from pytest_llmperf.measure.subject import Subject
from pytest_llmperf.measure.trials import TrialPlan
from pytest_llmperf.plugin import keywords
from pytest_llmperf.plugin.results.model import Model, parts
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Kind, Measurement
from pytest_llmperf.records.model_spec import LOAD_KEYWORDS, ModelSpec
from pytest_llmperf.records.workload import WORKLOAD_KEYWORDS, Workload
from pytest_llmperf.runner.settings import Settings

__tracebackhide__ = True


@dataclass(frozen=True)
class Target:
    kind: Kind
    declared: dict[str, Any]
    slot: Slot | None
    open: Callable[[TrialPlan], StreamKind]
    """It loads the model."""
    to_count: Callable[[Measurement], Subject]
    """From what was timed."""


@dataclass(frozen=True)
class Targets:
    """Those of one test."""

    marker: Mapping[str, Any]
    settings: Settings
    pool: Pool
    met: LengthsMet

    def stream(self, target: object, given: Mapping[str, Any]) -> Target:
        """The marker's workload is a default for models. A callable brings its own."""
        root = Path(self.settings.root)
        if not _is_model(target):
            function = _as_callable(target)
            self._require_pinned()
            described = keywords.select(keywords.merge(given), WORKLOAD_KEYWORDS)
            return _stream(declaration.of_callable(described, root), None, lambda: CallableSubject(function, described))
        workload = Workload.from_keywords(keywords.merge(given, self.marker))
        name, slot, spec = self._model(target, workload)
        declared = declaration.of_model(spec, workload, root)
        return _stream(declared, slot, lambda: ModelSubject(name, self._engine(slot), workload, self.met))

    def sweep(self, target: object, depths: Sequence[int], new_tokens: int) -> Target:
        if not _is_model(target):
            _as_callable(target)
            raise InputError("sweep() cannot set the depth of a callable. Give it a loaded or wrapped model.")
        workload = at_depth(depths[-1], new_tokens)
        name, slot, spec = self._model(target, workload)
        make_room = partial(self.pool.make_room, keep=slot)

        def deepest(timed: Measurement) -> Subject:
            """Where a cost of depth is largest."""
            reached = at_depth(timed.processes[-1].prompt_tokens or 0, new_tokens, warm=True)
            return ModelSubject(name, self._engine(slot), reached, self.met)

        return Target(
            "sweep",
            declaration.of_sweep(spec, workload, depths, Path(self.settings.root)),
            slot,
            lambda plan: SweepKind(name, self._engine(slot), depths, new_tokens, plan, self.met, make_room),
            deepest,
        )

    def sides(self, sides: object, given: Mapping[str, Any]) -> dict[str, Target]:
        """Beside a model, a callable gets only the keywords that describe its work."""
        if not (isinstance(sides, Mapping) and len(sides) > 1 and all(isinstance(key, str) and key for key in sides)):
            raise InputError(
                'compare() takes two or more targets by name, such as {"old": old_model, "new": new_model}.'
            )
        described = keywords.select(given, DESCRIBING_KEYWORDS) if any(map(_is_model, sides.values())) else given
        return {label: self.stream(each, given if _is_model(each) else described) for label, each in sides.items()}

    def _model(self, target: object, workload: Workload) -> tuple[str, Slot, ModelSpec | None]:
        if isinstance(target, Model):
            slot, spec = parts(target)
            if spec is None:
                self._require_pinned()
            return spec.model if spec else "the wrapped model", slot, spec
        if "model" not in self.marker:
            raise InputError(
                "There is nothing to measure. Name a model in @pytest.mark.llmperf(model=...), or give measure() a "
                "loaded model or a callable."
            )
        spec = ModelSpec.from_keywords(**keywords.select(self.marker, LOAD_KEYWORDS))
        return spec.model, self.pool.load(spec, workload.likely_length), spec

    def _engine(self, slot: Slot) -> Engine:
        engine = self.pool.engine(slot)
        if self.settings.machine is None and engine.describe().server == "remote":
            raise InputError(
                "This server runs on another machine, so our own hardware cannot key its baseline. "
                "Name that machine with --llmperf-machine=NAME."
            )
        return engine

    def _require_pinned(self) -> None:
        """Only the user knows where their code runs, so it shares a machine of several GPUs only if they say so."""
        gpu_worker.require(self.marker.get("device") in spanning.FIRST_GPU)


def _stream(declared: dict[str, Any], slot: Slot | None, subject: Callable[[], Subject]) -> Target:
    return Target("stream", declared, slot, lambda plan: StreamKind(subject(), plan), lambda _: subject())


def _is_model(target: object) -> bool:
    return target is None or isinstance(target, Model)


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
