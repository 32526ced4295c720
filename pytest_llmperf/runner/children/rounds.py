"""Rounds of fresh processes: one child for all tests, then another for those that want more."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter

from pytest_llmperf.machine import nvml
from pytest_llmperf.records.measurement import Measurement
from pytest_llmperf.runner.children import spreading
from pytest_llmperf.runner.children.messages import Finished, Invocation, Job, Progress, pack
from pytest_llmperf.runner.children.process import Interpreter
from pytest_llmperf.runner.children.shifts import Event, Shift, work
from pytest_llmperf.runner.children.spreading import Spread
from pytest_llmperf.runner.settings import Settings

_ID = attrgetter("id")


def run_rounds(
    invocation: Invocation,
    settings: Settings,
    tests: Mapping[str, str],
    earlier: Iterable[Measurement] = (),
    *,
    spread: Spread | None = None,
    early: Interpreter | None = None,
) -> Generator[Event]:
    """Each test ends in one `Finished` or `Lost`, as soon as that is final. Closing this stops every child.

    `early` is a child that has started already, for the first round.
    """

    def alone(job: Job, number: int) -> Iterator[Event]:
        return work([Shift(job, early=early if number == 1 else None)])

    if spread:
        tests = yield from _side_by_side(invocation, settings, tests, spread)
    yield from _rounds(invocation, settings, tests, tuple(earlier), alone)


def _side_by_side(
    invocation: Invocation, settings: Settings, tests: Mapping[str, str], spread: Spread
) -> Generator[Event, None, Mapping[str, str]]:
    """Returns the tests that are left."""
    gpus = nvml.visible_gpus()
    chosen = {test_id: tests[test_id] for group in spread.groups for test_id in group}
    if (count := min(len(gpus), spread.most_gpus, len(chosen))) < 2:
        return tests
    if not spreading.alike(gpus):
        yield Progress("measuring one test at a time, since the GPUs differ in model, memory or power limit")
        return tests
    yield Progress(f"measuring {len(chosen)} tests side by side on {count} GPUs")
    left = dict(tests)
    for event in _rounds(invocation, settings, chosen, (), partial(spreading.run_round, spread, gpus)):
        if isinstance(event, Finished):
            del left[event.id]
        yield event
    if left:
        yield Progress(f"measuring the other {len(left)} one at a time, with all {len(gpus)} GPUs")
    return left


def _rounds(
    invocation: Invocation,
    settings: Settings,
    tests: Mapping[str, str],
    earlier: Sequence[Measurement],
    run_round: Callable[[Job, int], Iterator[Event]],
) -> Iterator[Event]:
    waiting = dict(tests)
    done = min((len(each.processes) for each in earlier), default=0)
    held = {test_id: pack(each) for test_id, each in groupby(sorted(earlier, key=_ID), key=_ID)}
    for number in range(done + 1, settings.most_processes + 1):
        if not waiting:
            return
        if settings.mode != "check":
            yield Progress(f"process {number} of {settings.most_processes}")
        elif number > 1:
            yield Progress(f"process {number} of at most {settings.most_processes}, for {len(waiting)} not yet settled")
        job = Job(invocation, settings, waiting, held, last_round=number == settings.most_processes)
        held = {}
        for event in run_round(job, number):
            if isinstance(event, Finished) and event.passed and event.measured.again:
                held[event.id] = pack(outcome.measurement for outcome in event.measured.outcomes)
            else:
                yield event
        waiting = {test_id: file for test_id, file in waiting.items() if test_id in held}
