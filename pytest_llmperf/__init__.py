"""Catch LLM inference slowdowns with pytest.

The names in `__all__` are public, for type annotations and `except` clauses. The subpackages are not.

PYTEST_DONT_REWRITE: a worker imports this package before it starts pytest.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_llmperf.plugin.fixtures import LLMPerf, Models
    from pytest_llmperf.plugin.results.curve import Curve
    from pytest_llmperf.plugin.results.load import LoadCurve, LoadResult
    from pytest_llmperf.plugin.results.model import Model
    from pytest_llmperf.plugin.results.race import Race
    from pytest_llmperf.plugin.results.result import Result
    from pytest_llmperf.plugin.results.trial import TrialResult
    from pytest_llmperf.records.errors import (
        InputError,
        InvalidMeasurementError,
        LimitError,
        LlmperfError,
        TrialTimeoutError,
        UnavailableError,
    )
    from pytest_llmperf.records.samples import Exchange

__all__ = [
    "Curve",
    "Exchange",
    "InputError",
    "InvalidMeasurementError",
    "LLMPerf",
    "LimitError",
    "LlmperfError",
    "LoadCurve",
    "LoadResult",
    "Model",
    "Models",
    "Race",
    "Result",
    "TrialResult",
    "TrialTimeoutError",
    "UnavailableError",
]
_MODULES = {
    "Curve": "plugin.results.curve",
    "Exchange": "records.samples",
    "LLMPerf": "plugin.fixtures",
    "LoadCurve": "plugin.results.load",
    "LoadResult": "plugin.results.load",
    "Model": "plugin.results.model",
    "Models": "plugin.fixtures",
    "Race": "plugin.results.race",
    "Result": "plugin.results.result",
    "TrialResult": "plugin.results.trial",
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
