"""Measuring in this very process, with nobody to say when."""

from contextlib import closing

from pytest_llmperf.measure.deadline import Deadline
from pytest_llmperf.measure.kinds.stream import StreamKind
from pytest_llmperf.measure.trials import TrialPlan
from pytest_llmperf.records.measurement import Measurement


def timed(subject, trials=3, timeout_s=60, count_memory=False, **plan):
    return take_turns(StreamKind(subject, TrialPlan(Deadline(timeout_s), **plan)), trials, count_memory)


def take_turns(kind, turns, count_memory=False):
    with closing(kind):
        kind.begin(count_memory=count_memory)
        kind.warm_up()
        kind.around(lambda: [kind.turn(None) for _ in range(turns)])
        kind.end_timing()
        return kind.finish(Measurement(id="test"))
