"""The entry point. Every pytest run in the environment loads it, so the rest is imported only with a flag.

PYTEST_DONT_REWRITE: a worker imports this package before it starts pytest.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from pytest_llmperf.plugin import options, selection

if TYPE_CHECKING:
    from collections.abc import Iterator
    from pathlib import Path

    from pytest_llmperf.plugin.fixtures import LLMPerf, Models
    from pytest_llmperf.plugin.measuring import Measuring

_NOT_ASKED = "measures only with --llmperf"


def pytest_addoption(parser: pytest.Parser) -> None:
    options.declare(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    asked = vars(early_config.known_args_namespace)
    no_use = any(map(asked.get, ("llmperf_in_process", "llmperf_changed", "numprocesses", "tx", "collectonly")))
    if any(map(asked.get, options.ASKING)) and not no_use and not _is_worker(early_config):
        from pytest_llmperf.plugin.parent import head_start

        head_start.prepare(early_config)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "llmperf(model=None, **keywords): measure LLM inference, with the keywords of load() and measure()"
    )
    if options.asked_for(config) and not _is_worker(config):
        from pytest_llmperf.plugin import activation

        activation.activate(config)


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    """Our cache may lie within the project, and it holds other commits of it."""
    if collection_path.name != "pytest-llmperf":
        return None
    from pytest_llmperf.machine import user_cache

    return user_cache.is_at(collection_path.resolve()) or None


def pytest_itemcollected(item: pytest.Item) -> None:
    if selection.claim(item) and not _active(item.config):
        item.add_marker(pytest.mark.skip(reason=_NOT_ASKED))


@pytest.fixture
def llmperf(request: pytest.FixtureRequest) -> LLMPerf:
    """Measure a model or a callable, put limits on it, and compare it with its baseline."""
    return _measuring(request.config).fixture_for(request.node)


@pytest.fixture(scope="session")
def llmperf_models(request: pytest.FixtureRequest) -> Iterator[Models]:
    """Load, wrap and unload models. Each loads once, however many tests use it."""
    yield from _measuring(request.config).models_fixture()


def _active(config: pytest.Config) -> bool:
    return options.asked_for(config) or _is_worker(config)


def _is_worker(config: pytest.Config) -> bool:
    return config.pluginmanager.has_plugin(selection.WORKER)


def _measuring(config: pytest.Config) -> Measuring:
    if not _active(config):
        pytest.skip(_NOT_ASKED)
    measuring: Measuring | None = config.pluginmanager.get_plugin(selection.MEASURING)
    if measuring is None:
        pytest.fail(
            "This test requests an llmperf fixture dynamically, so it needs @pytest.mark.llmperf.", pytrace=False
        )
    return measuring
