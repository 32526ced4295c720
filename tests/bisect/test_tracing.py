"""From a slowdown to its culprits, by the real rule. Each process is one that a real host recorded, made slower."""

import random
from itertools import chain, count
from types import SimpleNamespace

import pytest
from made_up_hosts import slowed
from made_up_world import World, each_at, named, numbers
from msgspec.structs import replace
from replay_traces import read

from pytest_llmperf.bisect import tracing
from pytest_llmperf.bisect.answers import Answer
from pytest_llmperf.bisect.journal import Journal
from pytest_llmperf.bisect.search_runner import SearchRunner
from pytest_llmperf.bisect.session import Session
from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.records.metrics import resolve_tolerances
from pytest_llmperf.report import culprits
from pytest_llmperf.runner.comparison import Comparison
from pytest_llmperf.runner.settings import Settings
from support.replay import Replay

HOSTS = {"h100-quiet": 1.2, "h100-gpu-shared": 1.3, "h100-cpu-bursts": 1.3, "cpu-crowded": 1.5}


def as_environment(packages):
    return Environment([], numbers(packages))


class Replayed(Session):
    """A side is only its packages, and `factor` takes their versions."""

    def __init__(self, factor, host, seed):
        world = World(slow=None)
        environments = SimpleNamespace(
            resolver=world,
            catalogue=SimpleNamespace(installer=SimpleNamespace(releases=world.releases, unreachable=False)),
            interpreter=SimpleNamespace(version="3"),
        )
        super().__init__(
            SimpleNamespace(environments=environments, with_packages=as_environment), [], None, None, print
        )
        self.settings = Settings(root=".", baselines=".")
        self.recorded = Measurement(id="chat", kind="stream", processes=tuple(read(f"turns/{host}")))
        self._factor, self._random = factor, random.Random(seed)

    def run(self, plan, side, tests, title, *, old=None):
        order = chain.from_iterable(self._random.sample(self.recorded.processes, 6) for _ in count())
        start = self._random.randrange(len(self.recorded.processes[0].trials) // 2)

        def draw(environment):
            process = next(order)
            return self._slowed(replace(process, trials=process.trials[start:]), environment)

        ended = Replay(replace(self.recorded, processes=()), resolve_tolerances(), draw).run(plan, side, old)
        return Comparison(list(ended.outcomes), list(ended.before))

    def _slowed(self, process, environment):
        factor = self._factor(**environment.variables)
        return slowed(process, first=factor, decode=factor)


@pytest.fixture
def trace(tmp_path):
    def run(factor, host="h100-quiet", seed=0):
        session, good, bad, answer = Replayed(factor, host, seed), each_at(1), each_at(9), Answer()
        runner = SearchRunner(session, Journal(tmp_path, [host, seed], []))
        ends = runner.confirm(good, bad, [session.recorded.key])
        if ends.regressed:
            tracing.trace(runner, good, bad, ends, answer)
        return [culprit for culprit in answer.culprits for culprit in named(culprit.boundaries)], culprits.describe(
            answer
        )

    return run


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("host", "factor"), HOSTS.items())
def test_noise_does_not_mislead_it(trace, host, factor, seed):
    assert trace(lambda a, b, c: factor if b >= 6 else 1, host, seed)[0] == [("b", "5", "6")]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("host", HOSTS)
def test_noise_alone_names_no_one(trace, host, seed):
    assert trace(lambda a, b, c: 1, host, seed)[0] == []


def test_two_packages_that_each_slow_it_are_both_found(trace):
    assert sorted(trace(lambda a, b, c: 1 + 0.6 * (a >= 7) + 0.6 * (c >= 2))[0]) == [("a", "6", "7"), ("c", "1", "2")]


def test_two_releases_that_each_slow_it_are_both_found(trace):
    assert sorted(trace(lambda a, b, c: 1 + 0.3 * (a >= 3) + (a >= 8))[0]) == [("a", "2", "3"), ("a", "7", "8")]


def test_a_slowdown_that_came_went_and_came_again_is_told_as_that(trace):
    found, text = trace(lambda a, b, c: 2 if a in (3, 4, 5, 6, 8, 9) else 1)

    assert found == [("a", "7", "8")]
    assert "a 3, 4, 5, 6 measured slow too. The slowdown was fixed after that, and came back." in text


def test_a_slowdown_that_crept_in_is_a_range(trace):
    found, text = trace(lambda a, b, c: 1.025**a)

    assert found
    assert all(int(first_bad) - int(last_good) > 1 for _, last_good, first_bad in found)
    assert "The slowdown is gradual" in text
