"""`--llmperf-in-process`: the same questions and answers as with a worker, and no pipe."""

import os
from collections.abc import Generator
from functools import partial
from typing import Any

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
from pytest_llmperf.runner.attempt import Attempt, TestEnded
from pytest_llmperf.runner.baselines import Baselines
from pytest_llmperf.runner.bench import Bench
from pytest_llmperf.runner.crew import Crew
from pytest_llmperf.runner.hosts.host import Host
from pytest_llmperf.runner.judging import Judging
from pytest_llmperf.runner.messages import Job, Order, Question, Started
from pytest_llmperf.runner.plan import Plan
from pytest_llmperf.runner.results import RunResults
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.runner.workers import Member, Steps, Workers


class InProcess:
    def __init__(self, config: pytest.Config, plan: Plan, baselines: Baselines, results: RunResults) -> None:
        self._results, self._side, host = results, Side(Environment.current()), Host()
        self._judging, self._word = Judging(plan, baselines, host, self._side), worded(config, plan.settings, baselines)
        self._bench = Bench(Workers(), host, lambda _: None, self._side)
        self._orders: list[Order] = []
        self._member = Member(self._side, self._orders.append)
        self._attempt: Steps[TestEnded | None] | None = None
        pool, watch = Pool(partial(terminal.say, config)), Watch(config.rootpath, os.environ, whole_tree=False)
        self._measuring = Measuring(WorkerState(plan.settings, Job(()), self._ask, pool, watch))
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
        finished = self._measuring.finished(nodeid)
        if self._attempt:
            self._ask(finished)

    def _ask(self, question: Question) -> Any:
        if self._attempt is None:
            assert isinstance(question, Started)
            crew, case = Crew.of(self._member, self._bench), self._judging.open_case(question.id)
            self._attempt = Attempt(crew, case, self._judging, self._word).run()
        self._member.questions.append(question)
        attempt, self._attempt = self._attempt, None
        try:
            while not self._orders:
                next(attempt)
            self._attempt = attempt
        except StopIteration as end:
            self._results.add(end.value)
        return self._orders.pop()
