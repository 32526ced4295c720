"""While pytest imports torch to collect the tests, the first worker imports it too, so that it is paid for once.

That worker runs none of the user's code until it is given its job, so it loads no model and binds no port early.
"""

import sys
from contextlib import suppress
from pathlib import Path

import pytest

from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.runner.messages import Import
from pytest_llmperf.runner.worker_process import WorkerProcess

_PACKAGES = ("torch.", "transformers.")
_HEAD_START = pytest.StashKey["_HeadStart"]()


def prepare(config: pytest.Config) -> None:
    config.stash[_HEAD_START] = watcher = _HeadStart(config.invocation_params.dir)
    sys.meta_path.insert(0, watcher)
    config.add_cleanup(watcher.cancel)


def stop_watching(config: pytest.Config) -> None:
    """What ordinary tests import is of no use to the worker."""
    if watcher := config.stash.get(_HEAD_START, None):
        watcher.stop_watching()


def cancel(config: pytest.Config) -> None:
    if watcher := config.stash.get(_HEAD_START, None):
        watcher.cancel()


def take(config: pytest.Config) -> WorkerProcess | None:
    watcher = config.stash.get(_HEAD_START, None)
    # A package that the user hid by this trick was there for the worker's transformers to find.
    if watcher is None or watcher.worker is None or any(module is None for module in list(sys.modules.values())):
        cancel(config)
        return None
    return watcher.worker


class _HeadStart:
    """An import finder that finds nothing, and tells the worker what was asked for."""

    def __init__(self, directory: Path) -> None:
        self.worker: WorkerProcess | None = None
        self._directory = directory

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        # A package's own name is also looked up by code that only asks whether it is installed.
        if not name.startswith(_PACKAGES):
            return
        if self.worker is None:
            # Only now, so that it inherits the variables that the user set for the import.
            self.worker = WorkerProcess(Environment.current(self._directory))
        self.worker.send(Import(name))

    def stop_watching(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def cancel(self) -> None:
        self.stop_watching()
        if self.worker is not None:
            self.worker.dismiss()
        self.worker = None
