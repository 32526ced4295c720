"""A job's turn on one host: it takes the locks, builds the sides that the user has named, and runs its loops."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from pathlib import Path

from pytest_llmperf.environments import specs
from pytest_llmperf.environments.builds import Build
from pytest_llmperf.environments.indexes import Indexes
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.runner.attempt import TestEnded
from pytest_llmperf.runner.gpus import run_spread
from pytest_llmperf.runner.loop import Loop, survey
from pytest_llmperf.runner.sides import Side


def with_old_side(loop: Loop) -> Loop:
    """The loop with the old side that the user has named, if any."""
    settings = loop.plan.settings
    if not settings.names_old_side:
        return loop
    old = named_side(loop, settings.against, (), Indexes())
    if not survey([old], loop.job, loop.host)[0]:
        raise InputError(f"The old side cannot run: {old.log.why_not()}")
    return replace(loop, old=old)


def take_turn(
    loop: Loop,
    tests: Sequence[str],
    groups: Sequence[Sequence[str]],
    most_gpus: int,
    with_sides: Callable[[Loop], Loop] = with_old_side,
) -> Generator[TestEnded]:
    """`groups` holds, by model, the tests that may fit on one GPU."""
    loop.host.lock()
    try:
        own = [[each for each in group if each in tests] for group in groups]
        yield from run_spread(with_sides(loop), tests, own, most_gpus)
    finally:
        loop.host.unlock()


def named_side(loop: Loop, words: Sequence[str], other: Sequence[str], indexes: Indexes) -> Side:
    settings = loop.plan.settings
    environment = loop.host.build(words, other, indexes, Build(settings.build, Path(settings.root)))
    return Side(
        environment, specs.Spec(words, prefix=list(environment.command) if environment.is_prefix else None).name
    )
