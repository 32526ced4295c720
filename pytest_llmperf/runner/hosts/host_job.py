"""A job's turn on one host: it takes the locks, builds the old side that the user has named, and runs its loops."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path

from pytest_llmperf.environments import specs
from pytest_llmperf.environments.builds import Build
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.runner.attempt import TestEnded
from pytest_llmperf.runner.gpus import run_spread
from pytest_llmperf.runner.loop import Loop, survey
from pytest_llmperf.runner.sides import Side


def take_turn(
    loop: Loop, tests: Sequence[str], groups: Sequence[Sequence[str]], most_gpus: int
) -> Generator[TestEnded]:
    """`groups` holds, by model, the tests that may fit on one GPU."""
    host, settings = loop.host, loop.plan.settings
    against = () if settings.update else settings.against
    host.lock()
    try:
        if against not in ((), (specs.BASELINE,)):
            loop = replace(loop, old=_old_side(loop, against))
        yield from run_spread(loop, tests, [[each for each in group if each in tests] for group in groups], most_gpus)
    finally:
        host.unlock()


def _old_side(loop: Loop, words: Sequence[str]) -> Side:
    environment = loop.host.build(words, Build(loop.plan.settings.build, Path(loop.plan.settings.root)))
    old = Side(environment, specs.Spec(words, prefix=list(environment.command) if environment.is_prefix else None).name)
    if not survey([old], loop.job, loop.host)[0]:
        raise InputError(f"The old side cannot run: {old.log.why_not()}")
    return old
