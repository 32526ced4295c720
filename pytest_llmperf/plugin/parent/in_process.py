"""`--llmperf-in-process`: the same questions and answers as with a worker, and no pipe."""

from collections.abc import Generator
from functools import partial

import pytest

from pytest_llmperf.backends.pool import Pool
from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.machine import packages
from pytest_llmperf.machine.inputs.watching import Watch
from pytest_llmperf.plugin import selection
from pytest_llmperf.plugin.measuring import Measuring
from pytest_llmperf.plugin.parent import terminal
from pytest_llmperf.plugin.parent.decisions import worded
from pytest_llmperf.plugin.timing import WorkerState
from pytest_llmperf.runner.goals import Update
from pytest_llmperf.runner.messages import Job
from pytest_llmperf.runner.results import RunResults
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.runner.steering import Steering


class InProcess:
    def __init__(self, config: pytest.Config, goal: Update, results: RunResults) -> None:
        self._results, self._side = results, Side(Environment.current())
        self._steering = Steering(goal, self._side, {}, word=worded(config, goal))
        pool, watch = Pool(partial(terminal.say, config)), Watch(config.rootpath, whole_tree=False)
        self._measuring = Measuring(WorkerState(goal.settings, Job(()), self._steering.answer, pool, watch))
        config.pluginmanager.register(self._measuring, selection.MEASURING)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        """Models stay loaded from one test to the next, so the devices are held for the whole run."""
        if not any(map(selection.is_ours, session.items)):
            return (yield)
        self._side.log.packages = packages.installed()
        with terminal.holding_devices(session.config):
            return (yield)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._steering.answer(self._measuring.finished(nodeid))
        self._results.add(self._steering.ended.pop())
