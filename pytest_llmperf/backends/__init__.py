"""The `engines` behind one small protocol, what they share, and the pool of the models that they load.

The names here are all that a backend from another package needs. They are provisional, and import no engine.
"""

from pytest_llmperf.backends.load_warnings import logged_warnings
from pytest_llmperf.backends.protocol import SEED, Backend, Engine, Reply, Request
from pytest_llmperf.backends.registry import Entry
from pytest_llmperf.records.errors import InputError, InvalidMeasurementError, UnavailableError
from pytest_llmperf.records.measurement import Setup
from pytest_llmperf.records.model_spec import ModelSpec
from pytest_llmperf.records.samples import Memory
from pytest_llmperf.records.workload import Messages

__all__ = [
    "SEED",
    "Backend",
    "Engine",
    "Entry",
    "InputError",
    "InvalidMeasurementError",
    "Memory",
    "Messages",
    "ModelSpec",
    "Reply",
    "Request",
    "Setup",
    "UnavailableError",
    "logged_warnings",
]
