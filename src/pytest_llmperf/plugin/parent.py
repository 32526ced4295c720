"""The user's own pytest: it runs the ordinary tests, then has children run ours."""

import sys
from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path
from typing import Any

import pytest

from pytest_llmperf.baseline.store import Store
from pytest_llmperf.plugin import replay, selection
from pytest_llmperf.run.ledger import Ledger
from pytest_llmperf.run.messages import Finished, Invocation, Lost, Output, Progress
from pytest_llmperf.run.rounds import run_rounds
from pytest_llmperf.run.settings import Settings

_HANDED_BACK = "llmperf_tests"
# More than torch's own scratch space.
_A_MODEL_BYTES = 2**20


class Parent:
    def __init__(self, config: pytest.Config, settings: Settings, ledger: Ledger, progress: Callable[[str], None]):
        self._config = config
        self._settings = settings
        self._ledger = ledger
        self._progress = progress
        self._from_workers: dict[str, str] = {}
        started = config.invocation_params
        by_name = [f"-p{plugin}" for plugin in started.plugins or () if isinstance(plugin, str)]
        self._invocation = Invocation((*by_name, *map(str, started.args)), str(started.dir), tuple(map(str, sys.path)))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._from_workers |= getattr(node, "workeroutput", {}).get(_HANDED_BACK, {})

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        everything = session.items
        session.items = [item for item in everything if not selection.is_ours(item)]
        try:
            result = yield
        finally:
            session.items = everything
        tests = selection.in_model_order([item for item in everything if selection.is_ours(item)])
        if self._from_workers:
            tests = self._from_workers
            session.testscollected += len(tests)
            Store(Path(self._settings.baselines)).verify(tests)
        if tests:
            self._warn_of_models_here()
            self._measure(session, tests)
        return result

    def _measure(self, session: pytest.Session, tests: dict[str, str]) -> None:
        echo = self._config.getoption("capture", "fd") != "fd"
        with closing(run_rounds(self._invocation, self._settings, tests)) as events:
            for event in events:
                if isinstance(event, Progress):
                    self._progress(event.text)
                elif isinstance(event, Output) and echo:
                    print(event.text, end="", flush=True)
                elif isinstance(event, Lost):
                    replay.lost(self._config, event)
                elif isinstance(event, Finished):
                    self._ledger.add(event.measured, passed=event.passed)
                    replay.finished(self._config, event)
                _stop_if_asked(session)

    def _warn_of_models_here(self) -> None:
        torch = sys.modules.get("torch")
        if torch is None or not torch.cuda.is_initialized():
            return
        held = sum(map(torch.cuda.memory_allocated, range(torch.cuda.device_count())))
        if held > _A_MODEL_BYTES:
            self._progress(
                f"pytest's own process holds {held / 2**20:,.0f} MiB of GPU memory, which the measuring process "
                "cannot use. If a test module loads a model when it is imported, load it in a fixture."
            )


class Worker:
    """An xdist worker hands our tests back, so that they run once every worker has finished."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, config: Any, items: list[pytest.Item]) -> Generator[None]:
        yield
        config.workeroutput[_HANDED_BACK] = selection.in_model_order(list(filter(selection.is_ours, items)))
        items[:] = [item for item in items if not selection.is_ours(item)]


def _stop_if_asked(session: pytest.Session) -> None:
    if session.shouldfail:
        raise session.Failed(session.shouldfail)
    if session.shouldstop:
        raise session.Interrupted(session.shouldstop)
