"""`--llmperf-shard=I/N`: each job of a CI matrix measures its part of the suite."""

from collections.abc import Generator
from typing import Any

import pytest

from pytest_llmperf.plugin.grouping import by_model
from pytest_llmperf.runner.splitting import split_tests

_SPARE = "llmperf_spare_shard"
_IS_SPARE = pytest.StashKey[bool]()


def is_spare(config: pytest.Config) -> bool:
    """Whether there are tests to measure, and all fell to other shards. If no shard has any, that is a mistake."""
    return config.stash.get(_IS_SPARE, False)


class Sharding:
    def __init__(self, config: pytest.Config, number: int, count: int) -> None:
        self._config = config
        self._number = number
        self._count = count

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        # Before -k and -m, so that a test stays in its shard whatever else is selected.
        parts = split_tests(([item.nodeid for item in group] for group in by_model(items)), self._count)
        own = set(parts.pop(self._number - 1))
        others = {test_id for part in parts for test_id in part}
        yield
        left_out = [item for item in items if item.nodeid in others]
        self._config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item.nodeid not in others]
        spare = bool(left_out) and not any(item.nodeid in own for item in items)
        self._config.stash[_IS_SPARE] = getattr(self._config, "workeroutput", {})[_SPARE] = spare

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if getattr(node, "workeroutput", {}).get(_SPARE):
            self._config.stash[_IS_SPARE] = True

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and is_spare(self._config):
            session.exitstatus = pytest.ExitCode.OK
