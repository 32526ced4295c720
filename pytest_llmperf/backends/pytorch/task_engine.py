"""What the engines for embedding, reranking and speech share."""

from collections.abc import Callable, Sequence
from typing import Any

from pytest_llmperf.backends.protocol import Inputs
from pytest_llmperf.backends.pytorch import description, devices, memory
from pytest_llmperf.records.measurement import Setup
from pytest_llmperf.records.model_spec import Task
from pytest_llmperf.records.samples import Memory
from pytest_llmperf.records.workload import Workload


class TorchTaskEngine:
    """`tokenizer` is an object, a spec to load one from, or `None`."""

    backend = "transformers"

    def __init__(
        self, task: Task, model: Any, tokenizer: Any, *, context: int | None = None, warnings: Sequence[str] = ()
    ) -> None:
        self.task, self.model = task, model
        self._tokenizer, self._context, self._warnings = tokenizer, context, tuple(warnings)

    @property
    def tokenizer(self) -> Any:
        raise NotImplementedError

    def inputs(self, workload: Workload) -> Inputs:
        raise NotImplementedError

    def reset(self) -> None:
        devices.synchronize()

    def peak_memory(self, generate: Callable[[], object]) -> Memory | None:
        return memory.peak_of(self._modules(), generate)

    def describe(self) -> Setup:
        inner = next((each for each in self._modules() if type(each).__module__.startswith("transformers")), None)
        settings = description.settings(inner) if hasattr(inner, "config") else {}
        return Setup(self.backend, settings, memory.weight_bytes(self._modules()), self._warnings)

    def close(self) -> None:
        self.model = None
        devices.release()

    def _modules(self) -> list[Any]:
        return list(self.model.modules())
