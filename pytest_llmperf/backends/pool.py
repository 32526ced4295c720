"""The models of one process. Each loads once, however many tests use it, unless GPU memory is short."""

from dataclasses import dataclass, field
from typing import Any

from pytest_llmperf.backends import loading, registry, spanning
from pytest_llmperf.backends.out_of_memory import is_out_of_memory
from pytest_llmperf.backends.protocol import Engine, TaskEngine, task_of
from pytest_llmperf.backends.pytorch import devices
from pytest_llmperf.machine import gpu_worker
from pytest_llmperf.records.errors import InputError, InvalidMeasurementError
from pytest_llmperf.records.model_spec import ModelSpec, Task


@dataclass(eq=False)
class Slot:
    """A model's place in the pool, loaded or not. A wrapped model has no spec, so it cannot be loaded again."""

    spec: ModelSpec | None
    engine: Engine | TaskEngine | None = None
    task: Task = "generate"
    cost: loading.Cost | None = None
    problem: InvalidMeasurementError | None = None
    gpu_share: float | None = None
    """The share of its weights that was on a GPU when it was last loaded."""
    command: tuple[str, ...] = field(default=(), repr=False)
    """The command line, if this is a server that we start."""
    ready_s: float = 0


class Pool:
    def __init__(self, progress: loading.Progress) -> None:
        self.progress = progress
        self._loader = loading.Loader(progress)
        self._slots: list[Slot] = []  # The least recently used comes first.

    def load(self, spec: ModelSpec, needed_context: int = 0) -> Slot:
        """A load that would give wrong numbers raises nothing yet. It makes each measurement of the model `invalid`."""
        spec = self._loader.resolve(spec, needed_context)
        gpu_worker.require(spanning.keeps_to_first_gpu(spec))
        slot = next((slot for slot in self._slots if slot.spec == spec and not slot.command), None) or Slot(
            spec, task=spec.task or "generate"
        )
        self._use(slot)
        gpu_worker.require(slot.gpu_share == 1)
        return slot

    def serve(self, spec: ModelSpec, command: tuple[str, ...], ready_s: float) -> Slot:
        """A server that dies or does not get ready makes each measurement `invalid`."""
        gpu_worker.require(False)
        same = (slot for slot in self._slots if (slot.spec, slot.command) == (spec, command))
        self._use(slot := next(same, None) or Slot(spec, command=command, ready_s=ready_s))
        return slot

    def wrap(self, model: Any, tokenizer: Any) -> Slot:
        engine = registry.for_object(model).open().wrap(model, tokenizer)
        slot = Slot(None, engine, task_of(engine))
        self._slots.append(slot)
        return slot

    def engine(self, slot: Slot) -> Any:
        """An `Engine` or a `TaskEngine`, as the slot's task says. It is loaded again if it was unloaded."""
        self._use(slot)
        if slot.problem is not None:
            raise slot.problem
        if slot.engine is None:
            raise InputError("This wrapped model was unloaded. Call llmperf_models.wrap() on it again.")
        return slot.engine

    def unload(self, slot: Slot) -> None:
        engine, slot.engine = slot.engine, None
        if engine is not None:
            engine.close()

    def end_session(self) -> None:
        """Releases what is wrapped, and stops servers."""
        for slot in self._slots:
            if slot.spec is None or slot.command:
                self.unload(slot)

    def make_room(self, error: BaseException, keep: Slot | None) -> bool:
        """If `error` is a lack of memory, evict the least recently used model on the GPU. True means: try again."""
        others = self._evictable(keep) if is_out_of_memory(error) else []
        if others:
            self._evict(others[0])
        return bool(others)

    def _use(self, slot: Slot) -> None:
        if slot.engine is None and slot.problem is None and slot.spec is not None:
            try:
                (self._start if slot.command else self._fill)(slot, slot.spec)
            except InvalidMeasurementError as problem:
                slot.problem = problem.with_traceback(None)
        if slot in self._slots:
            self._slots.remove(slot)
        self._slots.append(slot)

    def _start(self, slot: Slot, spec: ModelSpec) -> None:
        try:
            slot.engine, slot.cost = self._loader.serve(spec, slot.command, slot.ready_s)
        except InvalidMeasurementError as error:
            # Other models and servers may hold the port or the GPU. They are loaded again when they are next used.
            others = [each for each in self._slots if each.engine and (each.command or each.gpu_share)]
            if error.reason != "server_died" or not others:
                raise
            for other in others:
                self._evict(other)
            self._start(slot, spec)

    def _fill(self, slot: Slot, spec: ModelSpec) -> None:
        expected_share = 1.0 if slot.gpu_share is None else slot.gpu_share
        self._load_evicting(slot, spec)
        # An engine that finds the GPU full may silently offload weights. Loading again on an empty GPU tells that from
        # offloading that the user asked for, and keeps the speed independent of other tests.
        offloaded = spec.device != "cpu" and slot.gpu_share is not None and slot.gpu_share < expected_share
        if offloaded and (others := self._evictable(slot)):
            self.unload(slot)
            for other in others:
                self._evict(other)
            self._load_evicting(slot, spec)
        if spec.device not in (None, "cpu") and slot.gpu_share == 0:
            self.unload(slot)
            raise InvalidMeasurementError(
                "cpu_fallback",
                f"device={spec.device!r} was asked for, but {spec.backend} put none of the weights there. Free the "
                "GPU's memory, and check options= for a setting that keeps the weights on the CPU.",
            )

    def _load_evicting(self, slot: Slot, spec: ModelSpec) -> None:
        while True:
            if devices.cuda_in_use():
                # What torch holds in reserve, or holds for a load that failed, is closed to other engines.
                devices.release()
            try:
                slot.engine, slot.cost = self._loader.load(spec)
            except Exception as error:
                if not self.make_room(error, keep=slot):
                    raise
            else:
                slot.gpu_share, slot.task = slot.engine.describe().gpu_share, task_of(slot.engine)
                return

    def _evictable(self, keep: Slot | None) -> list[Slot]:
        """A wrapped model has no `gpu_share`, so it is never among them."""
        return [slot for slot in self._slots if slot is not keep and slot.engine is not None and slot.gpu_share]

    def _evict(self, slot: Slot) -> None:
        assert slot.spec is not None
        held = "its port and its memory" if slot.command else "GPU memory"
        self.progress(f"unloading {slot.spec.model} to free {held}")
        self.unload(slot)
