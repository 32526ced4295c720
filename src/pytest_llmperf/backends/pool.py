"""The models of one process. Each loads once, however many tests use it."""

from dataclasses import dataclass
from typing import Any

from pytest_llmperf.backends import loading, registry
from pytest_llmperf.backends.protocol import Engine
from pytest_llmperf.records.errors import InputError, InvalidMeasurementError
from pytest_llmperf.records.model_spec import ModelSpec


@dataclass(eq=False)
class Slot:
    """A model's place in the pool, loaded or not. A wrapped model has no spec, so it cannot be loaded again."""

    spec: ModelSpec | None
    engine: Engine | None = None
    load_s: float | None = None
    problem: InvalidMeasurementError | None = None


class Pool:
    def __init__(self, progress: loading.Progress) -> None:
        self._progress = progress
        self._slots: list[Slot] = []

    def load(self, spec: ModelSpec, needed_context: int = 0) -> Slot:
        """An engine that cannot honour the request is no error yet: it makes each measurement `invalid`."""
        spec = loading.resolve(spec, needed_context)
        slot = next((slot for slot in self._slots if slot.spec == spec), None) or Slot(spec)
        self._fill(slot)
        return slot

    def wrap(self, model: Any, tokenizer: Any) -> Slot:
        slot = Slot(None, registry.for_object(model).open().wrap(model, tokenizer))
        self._slots.append(slot)
        return slot

    def engine(self, slot: Slot) -> Engine:
        """The slot's engine, loaded again if it was unloaded."""
        self._fill(slot)
        if slot.problem is not None:
            raise slot.problem
        if slot.engine is None:
            raise InputError("This wrapped model was unloaded. Call llmperf_models.wrap() on it again.")
        return slot.engine

    def unload(self, slot: Slot) -> None:
        engine, slot.engine = slot.engine, None
        if engine is not None:
            engine.close()

    def _fill(self, slot: Slot) -> None:
        if slot.engine is None and slot.problem is None and slot.spec is not None:
            try:
                slot.engine, slot.load_s = loading.load(slot.spec, self._progress)
            except InvalidMeasurementError as problem:
                slot.problem = problem.with_traceback(None)
        if slot not in self._slots:
            self._slots.append(slot)
