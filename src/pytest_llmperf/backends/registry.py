"""The backends by name. Nothing here imports an engine until it is asked for."""

import importlib
import importlib.util
from dataclasses import dataclass
from typing import cast

from pytest_llmperf.backends.protocol import Backend
from pytest_llmperf.records.errors import InputError, UnavailableError, unknown_name


@dataclass(frozen=True)
class Entry:
    """What is known about a backend before its engine is imported."""

    name: str
    module: str
    needs: tuple[str, ...]
    """Import names. The first is the engine, whose objects `wrap()` takes."""
    install: str
    random_format: str
    fixes_context: bool = False
    """The engine sets aside room for the whole context when it loads."""

    def open(self) -> Backend:
        """A missing engine is a skip. One that is installed but broken raises its own error."""
        for name in self.needs:
            if importlib.util.find_spec(name) is None:
                raise UnavailableError(f"The {self.name} backend needs {name}. Install it with: {self.install}")
        return cast(Backend, importlib.import_module(self.module))


_BUILT_IN = (
    Entry(
        "transformers",
        "pytest_llmperf.backends.transformers",
        needs=("transformers", "torch"),
        install="pip install transformers torch accelerate",
        random_format="dense",
    ),
    Entry(
        "autoawq",
        "pytest_llmperf.backends.autoawq",
        needs=("awq",),
        install="pip install autoawq transformers==4.51.3",
        random_format="awq",
        fixes_context=True,
    ),
)


def by_name(name: str) -> Entry:
    entries = {entry.name: entry for entry in _BUILT_IN}
    if name not in entries:
        raise unknown_name("backend", name, entries)
    return entries[name]


def for_object(model: object) -> Entry:
    """The backend for a user's own model: by the package of its class, or by its having `generate`."""
    for base in type(model).__mro__:
        for entry in _BUILT_IN:
            if base.__module__.partition(".")[0] == entry.needs[0] and hasattr(model, "generate"):
                return entry
    # PEFT and torch.compile wrap a transformers model in a class of their own.
    if hasattr(model, "generate") and hasattr(model, "generation_config"):
        return by_name("transformers")
    raise InputError(
        f"wrap() takes the model object of one of the backends, and a {type(model).__name__} is none. "
        "To time anything else, give measure() a callable that returns an iterator of tokens."
    )
