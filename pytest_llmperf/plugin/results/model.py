"""The user's handle on a model."""

from typing import Any

from pytest_llmperf.backends.pool import Pool, Slot
from pytest_llmperf.records.model_spec import ModelSpec


class Model:
    """From `llmperf_models.load()` or `wrap()`. If it was unloaded or evicted, using it loads it again."""

    def __init__(self, pool: Pool, slot: Slot, declared: ModelSpec | None) -> None:
        self._pool = pool
        self._slot = slot
        self._declared = declared

    def __repr__(self) -> str:
        return f"<Model {self._declared.model if self._declared else 'wrapped'}>"

    @property
    def model(self) -> Any:
        """The engine's own object. While you hold it, its memory cannot be released."""
        return self._pool.engine(self._slot).model

    @property
    def tokenizer(self) -> Any:
        """The engine's own tokenizer."""
        return self._pool.engine(self._slot).tokenizer


def parts(model: Model) -> tuple[Slot, ModelSpec | None]:
    """For the rest of the package: its place in the pool, and what the user declared."""
    return model._slot, model._declared
