"""Catch LLM inference slowdowns with pytest.

The names in `__all__` are public, for type annotations and `except` clauses. The subpackages are not.

PYTEST_DONT_REWRITE: a child process imports this package before it starts pytest.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_llmperf.plugin.fixtures import LLMPerf, Models
    from pytest_llmperf.records.errors import (
        InputError,
        InvalidMeasurementError,
        LimitError,
        LlmperfError,
        TrialTimeoutError,
        UnavailableError,
    )
    from pytest_llmperf.runner.public.curve import Curve
    from pytest_llmperf.runner.public.model import Model
    from pytest_llmperf.runner.public.race import Race
    from pytest_llmperf.runner.public.result import Result

__all__ = [
    "Curve",
    "InputError",
    "InvalidMeasurementError",
    "LLMPerf",
    "LimitError",
    "LlmperfError",
    "Model",
    "Models",
    "Race",
    "Result",
    "TrialTimeoutError",
    "UnavailableError",
]
_MODULES = {
    "Curve": "runner.public.curve",
    "LLMPerf": "plugin.fixtures",
    "Model": "runner.public.model",
    "Models": "plugin.fixtures",
    "Race": "runner.public.race",
    "Result": "runner.public.result",
}

# Hidden from type checkers, which would take any misspelt name for one that it provides.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Every pytest run in the environment imports this file, so nothing is loaded until it is asked for."""
        from importlib import import_module

        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'records.errors')}"), name)

    def __dir__() -> list[str]:
        return [*__all__, *(name for name in globals() if name.startswith("__"))]
