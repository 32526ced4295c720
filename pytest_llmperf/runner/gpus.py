"""Rounds on several GPUs at once, with one worker on each.

Such a worker sees one GPU and shares the host, so only its good news stands. Whatever else happens to a test there,
from a skip to a suspect to a crash, may be due to that, and is dropped. The test then starts over, alone.
"""

from collections.abc import Generator, Sequence

from pytest_llmperf.machine import gpu_worker
from pytest_llmperf.runner.loop import Loop, Share
from pytest_llmperf.runner.messages import Notice
from pytest_llmperf.runner.splitting import split_tests
from pytest_llmperf.runner.steering import TestEnded


def run_spread(
    loop: Loop, tests: Sequence[str], groups: Sequence[Sequence[str]], most_gpus: int
) -> Generator[TestEnded]:
    """`groups` holds, by model, the tests that may fit on one GPU."""
    gpus, left = loop.goal.host.gpus(), dict.fromkeys(tests)
    chosen = [test_id for group in groups for test_id in group if not loop.goal.old]
    count = min(len(gpus), most_gpus)

    def split(waiting: tuple[str, ...], number: int) -> list[Share]:
        parts = split_tests(([each for each in group if each in waiting] for group in groups), count)
        # GPUs of one model differ a little. Moving on in each round puts that into the baseline's spread.
        places = {(place + number - 1) % count: set(part) for place, part in enumerate(filter(None, parts))}
        return [
            Share(tuple(each for each in waiting if each in part), gpu_worker.variables(gpus[at], gpus), f"GPU {at}: ")
            for at, part in places.items()
        ]

    def stands(ended: TestEnded) -> bool:
        if not (ended.finished.passed and ended.outcomes):
            return False
        return (
            not (loop.goal.looks or ended.old)
            if ended.again
            else all(each.verdict != "inconclusive" for each in ended.outcomes)
        )

    # A baseline is for the machine, so it must not matter which of its GPUs a test gets.
    if min(count, len(chosen)) > 1 and not loop.goal.host.has_alike_gpus():
        loop.say(Notice("measuring one test at a time, since the GPUs differ in model, memory or power limit"))
    elif min(count, len(chosen)) > 1:
        loop.say(Notice(f"measuring {len(chosen)} tests side by side on {min(count, len(chosen))} GPUs"))
        for ended in loop.run(chosen, split=split, stands=stands):
            del left[ended.finished.id]
            yield ended
        if left:
            loop.say(Notice(f"measuring the other {len(left)} one at a time, with all {len(gpus)} GPUs"))
    yield from loop.run(list(left))
