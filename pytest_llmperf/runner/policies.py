"""Who starts, who goes next, and when to stop. These are pure, so that recordings can be replayed through them."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal, TypeVar

from pytest_llmperf.runner.plan import Plan
from pytest_llmperf.runner.settings import Settings

_T = TypeVar("_T")
Seat = Literal["new", "old"]
SlowCalls = Literal["unlikely", "possible", "seen"]
Memory = Mapping[str, int]
"""Bytes, on the host and on each GPU."""

_PAIR: tuple[Seat, ...] = "new", "old"
_RECORDING_WORKERS, _CHECK_WORKERS = 5, 3
# Workers of each side: in the first round, and in all. More start at once only where each has a core.
_SMALL_CREW, _LARGE_CREW, _MANY_CORES = (3, 8), (4, 10), 8
LONG_RUNS_AT_ONCE = 2 * _SMALL_CREW[0]
# The share of the free memory that workers may take. The rest covers later growth and other programs.
_USABLE = 0.8
# What a worker takes beyond its model: an engine's libraries, and a CUDA context.
WORKER_BYTES = 2 * 2**30

# With fewer, one hiccup could move the median.
_FEWEST_TRIALS = 3
# If a quarter of the calls are slow, ten trials see one 94% of the time.
_USUAL_TRIALS = 10
# Where the first five take this long, it is worth asking whether the rest can be spared.
_EARLY_TRIALS, _EXPENSIVE_S = 5, 2.0
_CHECKS_ALONE, _CHECKS_IN_TURNS = (_USUAL_TRIALS, 15), (2, 3, 4, 6, 9, 14, 20, 30, 40)
_FEWEST_OF_A_SIDE, _FEWEST_CHEAP_TURNS = 8, 9
# If every Nth call is slow, it comes at the same turn in each worker. Only more turns find it, not more workers.
_TURNS_FOR = {"unlikely": _CHECKS_IN_TURNS[0], "possible": 6, "seen": _USUAL_TRIALS}
# The default time for trials beyond the fewest: shared by all workers of a recording, and for each one in a check.
_RECORDING_S, _CHECK_S = 5.0, 10.0


def crew_size(
    plan: Plan, cores: int, *, in_turns: bool, is_long: bool = False, is_fine: bool = False
) -> tuple[int, int]:
    """How many workers of a side start first, and the most in all.

    A sweep and a run under load are `is_long`. A tolerance `is_fine` if it is within the noise between a few workers.
    """
    asked = 1 if plan.settings.in_process else plan.settings.processes
    if not in_turns:
        most = asked or (_RECORDING_WORKERS if plan.records else _CHECK_WORKERS)
        return most if plan.records else 1, most
    first, most = _LARGE_CREW if cores >= _MANY_CORES and not is_long else _SMALL_CREW
    first = (first + most) // 2 if is_fine else first
    # One pair cannot show how far processes differ by chance.
    most = max(asked or most, 1 if plan.old_code == "never" else 2)
    return min(plan.first_workers or first, most), most


def most_under_load(settings: Settings) -> tuple[int, int]:
    """The most workers that a test under load can take alone, and the most for both sides together."""
    plan = Plan(settings, records=settings.update, old_code="if needed")
    alone, of_a_side = (crew_size(plan, 0, in_turns=each, is_long=True)[1] for each in (False, True))
    may_pair = not settings.in_process and (settings.confirm or bool(settings.against))
    return 0 if settings.names_old_side else alone, 2 * of_a_side * may_pair


def hire(size: tuple[int, int], new_done: int, old_done: int | None, room: int | None) -> tuple[Seat, ...]:
    """The next crew of a test that has had so many workers. `old_done` is `None` where it has no old side."""
    first, most = size
    count = max(1, (first if new_done < first else most) - new_done)
    if old_done is None:
        return _PAIR[:1] * min(count, room or count)
    if new_done == old_done < most and room != 1:
        return _PAIR * min(count, (room or 2 * count) // 2)
    # Single workers alternate as new, old, old, new, so that drift favours no side. The last is new, to report.
    is_olds_turn = new_done % 2 == 1 or new_done + 1 == most
    return (
        ("old",) if old_done < most and (old_done < new_done or (old_done == new_done and is_olds_turn)) else ("new",)
    )


def room(free: Memory, need: Memory, held: Sequence[Memory]) -> int:
    """How many of the workers, in order, can grow from the memory that they hold to what they need."""
    left = {place: _USABLE * size for place, size in free.items()}
    for count, has in enumerate(held):
        left = {place: size - max(0, need.get(place, 0) - has.get(place, 0)) for place, size in left.items()}
        if min(left.values()) < 0:
            return count
    return len(held)


def order_of_turn(groups: Sequence[Sequence[_T]], rng: random.Random) -> list[_T]:
    """A random order, so that neither drift nor what ran just before favours anyone.

    A group, such as a pair, stays together. Its workers then run close in time even where a turn is long.
    """
    return [*chain(*(rng.sample(group, len(group)) for group in rng.sample(groups, len(groups))))]


@dataclass(frozen=True)
class Pace:
    """How many turns some workers take."""

    fewest: int
    most: int
    seconds: float
    """For one worker's trials beyond the `fewest`."""
    checks: tuple[int, ...] = ()
    """After so many turns the judge is asked whether to go on."""
    fewest_if_cheap: int = 0
    early: int | None = None
    """After this many turns, if they are expensive, the judge is asked whether the rest can be skipped."""
    step: int = 1
    """A set of prompts takes whole rounds."""


def pace(
    plan: Plan,
    *,
    workers: int,
    in_turns: bool,
    asks_judge: bool,
    trials: int | None,
    prompts: int,
    slow_calls: SlowCalls,
) -> Pace:
    """The pace of one of a side's `workers`. `trials` is the number that the test asks for, if any."""
    step, budget_s = max(prompts, 1), plan.settings.budget_s
    if count := trials or plan.trials:
        return Pace(count * step, count * step, 0.0, step=step)
    usual = max(_USUAL_TRIALS, _FEWEST_TRIALS * step)
    usual_s = _RECORDING_S / workers if plan.records and not in_turns else _CHECK_S
    seconds = usual_s if budget_s is None else budget_s
    if in_turns:
        fewest = max(_TURNS_FOR[slow_calls], -(-_FEWEST_OF_A_SIDE // workers)) if budget_s is None else _FEWEST_TRIALS
        most = max(_CHECKS_IN_TURNS[-1], usual)
        return Pace(fewest, most, seconds, _CHECKS_IN_TURNS, max(_FEWEST_CHEAP_TURNS, _FEWEST_TRIALS * step), step=step)
    if plan.records:
        return Pace(_FEWEST_TRIALS, usual, seconds, step=step)
    fewest = _FEWEST_TRIALS if budget_s is not None else _USUAL_TRIALS if workers == 1 else _EARLY_TRIALS
    if asks_judge and not prompts:
        return Pace(fewest, _CHECKS_ALONE[-1], seconds, _CHECKS_ALONE, early=_EARLY_TRIALS)
    return Pace(fewest, usual, seconds, step=step)


def is_check_due(pace: Pace, turns: int) -> bool:
    return turns == pace.early or any(turns - pace.step < each <= turns for each in pace.checks)


def enough(pace: Pace, turns: int, spent_s: float, is_settled: Callable[[bool], bool]) -> bool:
    """Whether to stop after `turns` that took one worker `spent_s`. `is_settled` is told whether it is asked early."""
    each_s = spent_s / turns
    is_expensive = each_s * _EARLY_TRIALS > _EXPENSIVE_S
    if turns == pace.early and is_expensive and is_settled(True):
        return True
    if turns < pace.fewest or turns % pace.step:
        return False
    if turns >= pace.most or each_s * (turns + pace.step - pace.fewest) > pace.seconds:
        return True
    is_due = turns != pace.early and is_check_due(pace, turns) and (is_expensive or turns >= pace.fewest_if_cheap)
    return is_due and is_settled(False)
