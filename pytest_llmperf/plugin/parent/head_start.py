"""The first worker starts while pytest collects the tests. If that imports torch, the worker imports it too.

That worker runs none of the user's code until it is given its job, so it loads no model and binds no port early.
"""

import os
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
    # The user may hide a package by setting it to None in sys.modules, but this worker has already seen it.
    if watcher is None or watcher.worker is None or any(module is None for module in list(sys.modules.values())):
        cancel(config)
        return None
    return watcher.worker


class _HeadStart:
    """An import finder that finds nothing, and tells the worker what was asked for."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.worker: WorkerProcess | None = WorkerProcess(Environment.current(directory))
        self._variables: dict[str, str] | None = dict(os.environ)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        # A package's own name is also looked up by code that only asks whether it is installed.
        if not (self.worker and name.startswith(_PACKAGES)):
            return
        variables, self._variables = self._variables, None
        if variables not in (None, dict(os.environ)):  # The user has set some for this import.
            self.worker.dismiss()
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
