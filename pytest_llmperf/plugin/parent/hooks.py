"""The user's own pytest: it runs the ordinary tests, then has workers run ours."""

import re
import sys
from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any

import pytest
from msgspec.structs import replace

from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.machine import packages
from pytest_llmperf.plugin import grouping, selection
from pytest_llmperf.plugin.parent import head_start, other_hosts, replay, terminal
from pytest_llmperf.plugin.parent.decisions import worded
from pytest_llmperf.plugin.parent.unaffected import Unaffected
from pytest_llmperf.runner.attempt import TestEnded
from pytest_llmperf.runner.baselines import Baselines
from pytest_llmperf.runner.hosts.host import Host
from pytest_llmperf.runner.hosts.host_job import take_turn
from pytest_llmperf.runner.loop import Loop
from pytest_llmperf.runner.messages import Finished, Job, Location, Notice
from pytest_llmperf.runner.plan import Plan
from pytest_llmperf.runner.progress import Progress
from pytest_llmperf.runner.results import RunResults
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.runner.worker_process import Output
from pytest_llmperf.runner.workers import ending_as_on_ctrl_c

_HANDED_BACK = "llmperf_tests"
# More than torch's own scratch space, so this much on the GPU must be the user's.
_A_MODEL_BYTES = 2**20
_NO_FIXTURE = re.compile(r"fixture '.*' not found")
_PLUGIN_OBJECTS = (
    "tests are measured in other processes, which no object in pytest.main(plugins=...) can reach. "
    "Give the plugin by its module's name, or use --llmperf-in-process."
)


class Parent:
    def __init__(self, config: pytest.Config, plan: Plan, baselines: Baselines, results: RunResults) -> None:
        self._config, self._plan, self._settings = config, plan, plan.settings
        self._baselines, self._results = baselines, results
        self._progress = partial(terminal.say, config)
        self._from_workers = grouping.plan([])
        self._workers = 0
        self._environment = Environment.current(config.invocation_params.dir)
        # What another host runs, or a side that the user has named, cannot be checked from here.
        is_checkable = not (self._settings.hosts or (self._settings.against and not self._settings.update))
        self._unaffected = Unaffected(config, self._settings, baselines) if is_checkable else None

    def pytest_sessionfinish(self) -> None:
        if self._unaffected:
            self._unaffected.remember()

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
        if not plan["by_model"]:
            head_start.cancel(self._config)
        session.items = [item for item in everything if not selection.is_ours(item)]
        try:
            result = yield
        finally:
            session.items = everything
        if self._workers:
            plan = self._from_workers
            session.testscollected += len(tests := grouping.tests_of(plan))
            self._baselines.prepare(tests)
        if self._config.getoption("llmperf_changed") and not self._settings.update:
            locations = {item.nodeid: item.location for item in everything if selection.is_ours(item)}
            left_out = [each for each in grouping.tests_of(plan) if self._leave_out(each, locations.get(each))]
            plan = grouping.without(plan, set(left_out))
        if plan["by_model"]:
            with ending_as_on_ctrl_c(), terminal.display(self._config):
                self._measure(session, plan)
        return result

    def _leave_out(self, test_id: str, location: Location | None) -> bool:
        if outcomes := self._unaffected and self._unaffected.outcomes(test_id):
            self._results.add(TestEnded(Finished(test_id, passed=True), outcomes, packages.installed()))
            replay.unaffected(self._config, outcomes, location)
        return bool(outcomes)

    def _measure(self, session: pytest.Session, plan: grouping.TestPlan) -> None:
        started, seed = self._config.invocation_params, self._config.getoption("randomly_seed", None)
        added = [f"-p{plugin}" for plugin in started.plugins or () if isinstance(plugin, str)]
        job = Job((*added, *map(str, started.args)), seed=seed if isinstance(seed, int) else None)
        job = replace(job, traces=bool(self._unaffected))
        word = worded(self._config, self._settings, self._baselines)
        loop = Loop(self._plan, self._baselines, Side(self._environment), job, self._say, word=word)
        with closing(self._run(loop, plan)) as tests:
            for ended in tests:
                traces, loop.side.traces = loop.side.traces, []
                self._results.add(self._unaffected.note(ended, traces) if self._unaffected else ended)
                if len(added) < len(started.plugins or ()) and _NO_FIXTURE.search(ended.finished.why or ""):
                    self._progress(_PLUGIN_OBJECTS)
                terminal.display(self._config).clear()
                replay.finished(self._config, ended.finished)
                _stop_if_asked(session)

    def _run(self, loop: Loop, plan: grouping.TestPlan) -> Generator[TestEnded]:
        if self._settings.hosts:
            return other_hosts.run(loop, plan)
        self._warn_of_models_here()
        self._config.add_cleanup((host := Host(self._say)).close)
        loop.host, loop.early = host, head_start.take(self._config)
        return take_turn(loop, grouping.tests_of(plan), plan["on_one_gpu"], self._workers)

    def _say(self, said: Notice | Progress | Output) -> None:
        if isinstance(said, Notice):
            self._progress(said.text, even_if_quiet=said.even_if_quiet)
        elif isinstance(said, Progress):
            self._progress(said)
        elif self._config.getoption("capture", "fd") != "fd":
            terminal.display(self._config).clear()
            print(said.text, end="", flush=True)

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


class HandingBack:
    """An xdist worker hands our tests back, so that they run once every worker has finished."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, config: Any, items: list[pytest.Item]) -> Generator[None]:
        collected = {item: item.nodeid for item in items}

        def own_id(item: pytest.Item) -> str:
            """Under `--dist loadgroup`, xdist may add `@group`, which no other process would collect."""
            return collected[item] if item.nodeid.startswith(f"{collected.get(item)}@") else item.nodeid

        yield
        config.workeroutput[_HANDED_BACK] = grouping.plan(items, own_id)
        items[:] = [item for item in items if not selection.is_ours(item)]


def _stop_if_asked(session: pytest.Session) -> None:
    if session.shouldfail:
        raise session.Failed(session.shouldfail)
    if session.shouldstop:
        raise session.Interrupted(session.shouldstop)
