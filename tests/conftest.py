"""Which tests run in which environment, and the sample project that the plugin is tested in."""

import importlib.util
import os
import shutil

import pytest
from hypothesis import Phase, settings
from hypothesis.internal.conjecture import providers

from pytest_llmperf.backends import registry
from pytest_llmperf.machine import nvml
from pytest_llmperf.records import scrubbing
from support.project import Project

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=50, database=None, phases=[Phase.explicit, Phase.generate]
)
settings.load_profile("seeded")
# Hypothesis also draws from the constants of every imported module, so examples would depend on which tests ran before.
providers.is_local_module_file = lambda path: False


def pytest_addoption(parser):
    parser.addoption("--engines", help="leave out the tests of every engine but these, such as transformers,autoawq")


def pytest_collection_modifyitems(config, items):
    option = config.getoption("engines")
    wanted = None if option is None else set(option.split(","))
    left_out = [item for item in items if wanted is not None and not set(_engines(item)) <= wanted]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
    has_gpu = bool(nvml.visible_gpus())
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        for mark in item.iter_markers("program"):
            if not shutil.which(mark.args[0]):
                item.add_marker(pytest.mark.skip(reason=f"needs {mark.args[0]}: {mark.kwargs['install']}"))
        for entry in map(registry.by_name, _engines(item)):
            if not all(map(importlib.util.find_spec, entry.needs)):
                item.add_marker(pytest.mark.skip(reason=f"needs {entry.name}: {entry.install}"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"Only GPU tests may skip in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _nothing_kept_private():
    """One test's prompts must not be cut from another's messages."""
    yield
    scrubbing._kept.clear()


@pytest.fixture
def project(pytester, monkeypatch):
    return Project(pytester, monkeypatch)


@pytest.fixture(scope="session")
def cache_folder(tmp_path_factory):
    """Shared, so that pytest and numpy are compiled once."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def shop(tmp_path, cache_folder):
    from support.wheels import Shop  # It needs uv, which tests on a GPU do without.

    return Shop(tmp_path, cache_folder)


def _engines(item):
    return [name for mark in item.iter_markers("engine") for name in mark.args]


@pytest.fixture
def injected_loop(monkeypatch):
    """Our event loop on the injected clock, where a wait takes no real time."""
    from support import injected

    injected.install(monkeypatch)
    loop = injected.skip_waits(monkeypatch)
    yield loop
    loop.close()
