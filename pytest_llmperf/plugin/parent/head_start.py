"""While pytest imports torch to collect the tests, the first child imports it too, so that it is paid for once.

That child runs none of the user's code until it is given its job, so it loads no model and binds no port early.
"""

import sys
from contextlib import suppress

import pytest

from pytest_llmperf.runner.children.messages import Expect, Import
from pytest_llmperf.runner.children.process import Interpreter, environment

_PACKAGES = ("torch.", "transformers.")
_HEAD_START = pytest.StashKey["_HeadStart"]()


def prepare(config: pytest.Config) -> None:
    config.stash[_HEAD_START] = watcher = _HeadStart(str(config.invocation_params.dir))
    sys.meta_path.insert(0, watcher)
    config.add_cleanup(watcher.cancel)


def stop_watching(config: pytest.Config) -> None:
    """What ordinary tests import is of no use to the child."""
    if watcher := config.stash.get(_HEAD_START, None):
        watcher.stop_watching()


def cancel(config: pytest.Config) -> None:
    if watcher := config.stash.get(_HEAD_START, None):
        watcher.cancel()


def take(config: pytest.Config) -> Interpreter | None:
    watcher = config.stash.get(_HEAD_START, None)
    # A package that the user hid by this trick was there for the child's transformers to find.
    if watcher is None or watcher.child is None or any(module is None for module in list(sys.modules.values())):
        cancel(config)
        return None
    watcher.child.send(Expect(environment()))
    return watcher.child


class _HeadStart:
    """An import finder that finds nothing, and tells the child what was asked for."""

    def __init__(self, directory: str) -> None:
        self.child: Interpreter | None = None
        self._directory = directory

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        # A package's own name is also looked up by code that only asks whether it is installed.
        if not name.startswith(_PACKAGES):
            return
        if self.child is None:
            # Only now, so that it inherits the variables that the user set for the import.
            self.child = Interpreter(self._directory, list(map(str, sys.path)))
        self.child.send(Import(name))

    def stop_watching(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def cancel(self) -> None:
        self.stop_watching()
        if self.child is not None and self.child.process.returncode is None:
            self.child.dismiss()
        self.child = None
