"""Errors whose message is complete: it names the cause and the next step, so no traceback is shown."""

import difflib
from collections.abc import Iterable


class LlmperfError(Exception):
    """Base of every error that pytest-llmperf raises on purpose."""

    def __init_subclass__(cls) -> None:
        # pytest prints an error's module before its message, and the internal path would fill the line.
        if cls.__module__.startswith("pytest_llmperf."):
            cls.__module__ = "pytest_llmperf"


class InputError(LlmperfError, ValueError):
    """An argument, a setting or a file that cannot be used."""


class PromptError(InputError):
    """A prompt that the model cannot take. Of several, whoever knows its place adds that."""


class UnavailableError(LlmperfError):
    """An engine or a GPU that this machine lacks. The test is skipped."""


class TrialTimeoutError(LlmperfError):
    """A trial that did not end."""


class InvalidMeasurementError(LlmperfError):
    """The number would be wrong, so the verdict is `invalid`."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class LimitError(LlmperfError, AssertionError):
    """One of the user's assertions does not hold."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a misspelt name, with the likeliest right one."""
    choices = sorted(known)
    close = difflib.get_close_matches(name, choices, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices)}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")
