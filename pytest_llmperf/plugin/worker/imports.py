"""Waiting workers import the engines while the first one of their side does, and run none of the user's code."""

import hashlib
import importlib
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress

from pytest_llmperf.machine import import_time
from pytest_llmperf.runner.messages import Import

_ENGINES = (
    "torch",
    "transformers",
    "sentence_transformers",
    "accelerate",
    "llama_cpp",
    "jax",
    "onnxruntime",
    "sklearn",
)
# They differ from worker to worker, and no engine reads them.
_OURS = ("_LLMPERF", "PYTEST_", "PYTHONPATH")


class Relay:
    """An import finder that finds nothing, and tells what was asked for."""

    def __init__(self, tell: Callable[[Import], None]) -> None:
        self._tell = tell

    def start(self) -> None:
        sys.meta_path.insert(0, self)

    def stop(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if not _is_of_an_engine(name):
            return
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        # Code that only asks whether a module is installed gets here too.
        is_imported = frames[1].f_code.co_name == "_find_and_load_unlocked"
        is_nested = any(
            f.f_code.co_name == "<module>" and _is_of_an_engine(f.f_globals.get("__name__", "")) for f in frames
        )
        if is_imported and not is_nested:
            self._tell(Import(name, _state()))


def follow(order: Import) -> bool:
    """Imports the module, unless the first worker's variables or hidden packages differ from ours. Says which."""
    if order.module not in sys.modules:
        if order.variables not in (None, _state()):
            return False
        import_time.start()
        with suppress(ImportError):  # Libraries try optional modules, and each attempt is passed on.
            importlib.import_module(order.module)
        import_time.stop()
    return True


def _is_of_an_engine(name: str) -> bool:
    return name.partition(".")[0] in _ENGINES


def _state() -> str:
    """The variables, and the packages that the user has hidden from an engine by setting them to `None`."""
    variables = sorted(each for each in os.environ.items() if not each[0].startswith(_OURS))
    hidden = sorted(name for name, module in list(sys.modules.items()) if module is None)
    return hashlib.sha256(ascii((variables, hidden)).encode()).hexdigest()
