"""Timing the sides of a `compare()` in turns, so that each round meets one moment of the machine."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial

from msgspec.structs import replace

from pytest_llmperf.backends.out_of_memory import is_out_of_memory
from pytest_llmperf.measure import pacing
from pytest_llmperf.measure.trials import Observation, Observer, observe
from pytest_llmperf.records.samples import Trial
from pytest_llmperf.runner.metering.case import Case
from pytest_llmperf.verdict.race import unequal_work

__tracebackhide__ = True

_APART = "The models do not fit in memory together, so they ran one after the other. The intervals allow for that."


class _EvictedError(Exception):
    """Loading one side has unloaded another."""


def run(cases: Sequence[Case]) -> None:
    if observations := _in_turns_if_they_fit(cases):
        for case, observation in zip(cases, observations, strict=True):
            case.add(observation)
        return
    # Every other process goes backwards, so that a drift of the machine favours no side.
    for case in cases[:: -1 if len(cases[0].measurement.processes) % 2 else 1]:
        case.time(partial(_alone, case))
        entrant = case.measurement.entrant
        case.measurement = replace(case.measurement, entrant=entrant and replace(entrant, in_turns=False))
    _note(cases[0], _APART)


def note_unequal_work(cases: Mapping[str, Case]) -> None:
    if found := list(unequal_work({label: case.measurement.processes[-1] for label, case in cases.items()})):
        _note(next(iter(cases.values())), f"Warning: the sides did unequal work. They differ in {'; '.join(found)}.")


def _in_turns_if_they_fit(cases: Sequence[Case]) -> list[Observation]:
    try:
        return _in_turns(cases)
    except Exception as error:
        if not (isinstance(error, _EvictedError) or is_out_of_memory(error)):
            raise
    return []


def _in_turns(cases: Sequence[Case]) -> list[Observation]:
    with ExitStack() as stack:
        subjects = []
        for count, case in enumerate(cases, 1):
            with case.refusing():
                subjects.append(stack.enter_context(closing(case.target.subject())))
            _require_loaded(cases[:count])
        observers = []
        for case, subject in zip(cases, subjects, strict=True):
            with case.refusing():
                observers.append(Observer(subject, case.plan))
            _require_loaded(cases)  # A callable may have loaded a model of its own.

        def trial(side: int) -> Trial:
            with cases[side].refusing():
                return observers[side].trial()

        plan = cases[0].plan
        by_side = pacing.take_turns(trial, len(cases), count=plan.trials, budget_s=plan.budget_s)
        processes = [observer.process(trials) for observer, trials in zip(observers, by_side, strict=True)]
        observations = []
        for case, observer, process in zip(cases, observers, processes, strict=True):
            with case.refusing():
                observations.append(observer.finish(process))
        return observations


def _require_loaded(cases: Sequence[Case]) -> None:
    if any(case.target.slot and case.target.slot.engine is None for case in cases):
        raise _EvictedError


def _alone(case: Case) -> Observation:
    return observe(case.target.subject(), case.plan)


def _note(case: Case, note: str) -> None:
    case.measurement = replace(case.measurement, notes=tuple(dict.fromkeys((*case.measurement.notes, note))))
