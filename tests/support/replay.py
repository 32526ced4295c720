"""The loop that ships, with workers that play recorded processes in place of running tests."""

import random
from types import SimpleNamespace
from unittest import mock

from msgspec.structs import replace

from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.judge.decide import OldSide
from pytest_llmperf.machine.memory import HOST
from pytest_llmperf.records.measurement import Machine
from pytest_llmperf.runner import messages as said
from pytest_llmperf.runner import turns, workers
from pytest_llmperf.runner.baselines import Baselines
from pytest_llmperf.runner.hosts.host import Host
from pytest_llmperf.runner.loop import Loop
from pytest_llmperf.runner.old_sides import OldSides, Sought
from pytest_llmperf.runner.plan import Plan
from pytest_llmperf.runner.settings import Settings
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.runner.worker_process import Exited
from pytest_llmperf.store.baseline_file import Baseline

SETTINGS = Settings(root="/nowhere", baselines="/nowhere/baselines")


class _Worker:
    def __init__(self, host, process):
        self._host, self._process = host, process
        self._talk = self._conversation()
        next(self._talk)

    def follow(self, hear):
        self._hear = hear

    def send(self, order):
        try:
            self._hear(self._talk.send(order))
        except StopIteration:
            self._hear(Exited(0))

    def ask_to_leave(self):
        pass

    wait = kill = ask_to_leave

    def _conversation(self):
        measurement, tolerances, process = self._host.measurement, self._host.tolerances, self._process
        yield
        yield said.Suite(SETTINGS, {}, (measurement.id,), (), {}, (), {}, {}, None)
        yield said.Started(measurement.id, ("", 0, ""), exclusive=self._host.exclusive)
        yield said.Loaded()
        yield said.Ready((measurement,), tolerances, None, is_model=True)
        order, left, taken = (yield said.Warm()), list(process.trials), []
        while isinstance(order, said.Go):
            trials = [replace(each, turn=order.turn) for each in left[:1]]
            taken, left = taken + trials, left[1:]
            order = yield said.Timed(replace(process, trials=tuple(trials)) if trials else None)
        self._host.trials.append(len(taken))
        whole = said.Measured(replace(measurement, processes=(replace(process, trials=tuple(taken)),)), tolerances)
        if (yield whole).count:
            yield said.Counted(measurement.key, None, None)
        yield said.BodyEnded(raised=False, count_later=False)
        yield said.Finished(measurement.id, passed=True)


class Replay(Host):
    """`draw(environment)` gives the next worker's recording. A worker whose recording ends takes no more turns."""

    def __init__(self, measurement, tolerances, draw, *, cores=2, exclusive=False):
        super().__init__()
        self.measurement, self.tolerances, self.exclusive = measurement, dict(tolerances), exclusive
        self.trials = []
        """How many each worker took."""
        self._draw, self._cores = draw, cores

    def start(self, environment, job):
        return _Worker(self, self._draw(environment))

    def machine(self, name):
        return Machine("any", self._cores)

    def cores(self):
        return self._cores

    def free_memory(self):
        return {HOST: 0}  # No worker needs any, and none is kept spare.

    def check(self, baseline, *, most=None, unchanged=False):
        """Against the stored times alone."""
        return self.run(Plan(replace(SETTINGS, processes=most)), side("new"), None, baseline, unchanged=unchanged)

    def against(self, *, most=None):
        return self.run(Plan(replace(SETTINGS, processes=most)), side("new"), side("old"))

    def plain_check(self, baseline):
        """After a commit, so that the baseline's code runs unless the stored times are surely fine."""
        built = SimpleNamespace(code=SimpleNamespace(checkout=SimpleNamespace(commit=None)))
        sought = Sought(SimpleNamespace(side=side("old"), built=built), runs=True)
        with mock.patch.multiple(OldSides, seek=lambda *_: sought, inspect=lambda *_: OldSide("baseline")):
            return self.run(Plan(SETTINGS, old_code="if needed"), side("new"), None, baseline)

    def record(self):
        ended = self.run(Plan(SETTINGS, records=True, uses_baselines=False), side("new"), None)
        return Baseline.of(ended.outcomes[0].measurement)

    def run(self, plan, new, old, baseline=None, *, unchanged=False):
        baselines, rng = Baselines(plan.settings), random.Random(0)
        baselines._find, baselines._is_unchanged = lambda *_: (baseline, []), lambda *_: unchanged
        loop = Loop(plan, baselines, new, said.Job(()), lambda _: None, old, host=self)
        with (
            mock.patch.object(turns, "random", SimpleNamespace(Random=lambda: rng)),
            mock.patch.object(workers, "source"),
        ):
            (ended,) = loop.run([self.measurement.id])
        return ended


def side(name):
    return Side(Environment([name]), name)
