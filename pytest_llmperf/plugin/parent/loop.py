"""The user's own pytest: it runs the ordinary tests, then has children run ours."""

import sys
from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path
from typing import Any

import pytest

from pytest_llmperf.plugin import grouping, selection
from pytest_llmperf.plugin.parent import head_start, replay, waiting
from pytest_llmperf.runner.children.messages import Finished, Invocation, Lost, Output, Progress
from pytest_llmperf.runner.children.rounds import run_rounds
from pytest_llmperf.runner.children.spreading import Spread
from pytest_llmperf.runner.ledger import Ledger
from pytest_llmperf.runner.settings import Settings
from pytest_llmperf.store.baseline_folder import Store

_HANDED_BACK = "llmperf_tests"
# More than torch's own scratch space.
_A_MODEL_BYTES = 2**20


class Parent:
    def __init__(self, config: pytest.Config, settings: Settings, ledger: Ledger, progress: Callable[[str], None]):
        self._config = config
        self._settings = settings
        self._ledger = ledger
        self._progress = progress
        self._from_workers = grouping.plan([])
        self._workers = 0
        self._sys_path = tuple(map(str, sys.path))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: list[object]) -> None:
        self._workers = len(specs)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._from_workers = getattr(node, "workeroutput", {}).get(_HANDED_BACK, self._from_workers)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        everything = session.items
        plan = grouping.plan(everything)
        head_start.stop_watching(self._config)
        if not plan["tests"]:
            head_start.cancel(self._config)
        session.items = [item for item in everything if not selection.is_ours(item)]
        try:
            result = yield
        finally:
            session.items = everything
        if self._workers:
            plan = self._from_workers
            session.testscollected += len(plan["tests"])
            Store(Path(self._settings.baselines)).verify(plan["tests"])
        if plan["tests"]:
            self._warn_of_models_here()
            with waiting.turn(self._config):
                self._measure(session, plan)
        return result

    def _measure(self, session: pytest.Session, plan: grouping.Plan) -> None:
        echo = self._config.getoption("capture", "fd") != "fd"
        spread = Spread(plan["on_one_gpu"], self._workers) if self._workers else None
        early = head_start.take(self._config)
        with closing(
            run_rounds(self._invocation(), self._settings, plan["tests"], spread=spread, early=early)
        ) as events:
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

    def _invocation(self) -> Invocation:
        started = self._config.invocation_params
        added = [f"-p{plugin}" for plugin in started.plugins or () if isinstance(plugin, str)]
        # pytest-randomly would draw another seed in each child than the one that it showed.
        if isinstance(seed := self._config.getoption("randomly_seed", None), int):
            added.append(f"--randomly-seed={seed}")
        return Invocation((*added, *map(str, started.args)), str(started.dir), self._sys_path)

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
        config.workeroutput[_HANDED_BACK] = grouping.plan(items)
        items[:] = [item for item in items if not selection.is_ours(item)]


def _stop_if_asked(session: pytest.Session) -> None:
    if session.shouldfail:
        raise session.Failed(session.shouldfail)
    if session.shouldstop:
        raise session.Interrupted(session.shouldstop)
