"""A worker: a pytest that measures as its parent tells it to. It judges nothing and writes nothing.

PYTEST_DONT_REWRITE: a worker imports this package before it starts pytest.
"""

import sys
from importlib import import_module
from typing import NoReturn

import pytest

from pytest_llmperf.plugin import selection
from pytest_llmperf.plugin.worker import link
from pytest_llmperf.runner.messages import COMMAND_FLAG


def main() -> NoReturn:
    """In a Python interpreter. A worker that is started through a command loads this plugin with `-p`."""
    import_module(f"{__name__}.hooks")  # While the job is still to come.
    sys.exit(pytest.main(["-p", __name__, *link.connect(behind_a_command=False).job.args]))


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    from pytest_llmperf.plugin.worker.hooks import WorkerHooks
    from pytest_llmperf.plugin.worker.options import Quieted

    parser.addoption(COMMAND_FLAG, action="store_true")
    pluginmanager.register(Quieted())
    pluginmanager.register(WorkerHooks(), selection.WORKER)
