"""Measuring with no test and no baseline, for `llmperf doctor`."""

import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

from pytest_llmperf.backends.pool import Pool
from pytest_llmperf.machine import nvml
from pytest_llmperf.machine.health import HealthWatch
from pytest_llmperf.machine.probe import cpu_counters, host_probe_us
from pytest_llmperf.machine.turns import turn
from pytest_llmperf.records.samples import Process, Trial
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner.metering.bench import Bench
from pytest_llmperf.runner.metering.meter import Meter
from pytest_llmperf.runner.settings import Settings

# Long enough to meet a neighbour that works in bursts.
_WATCH_S = 2.0
_PROBES_A_TRIAL = 10
_BUDGET_S = 4.0


def of_machine(progress: Callable[[str], None]) -> Process:
    """The host probe as the work, under the same watch as a measurement."""
    with turn(progress):
        return _probe()


def _probe() -> Process:
    watch, trials = HealthWatch(threads=None, on_gpu=bool(nvml.visible_gpus())), []
    end = time.monotonic() + _WATCH_S
    while time.monotonic() < end:
        (cpu_before, queued_before), waits = cpu_counters(), sorted(host_probe_us() for _ in range(_PROBES_A_TRIAL))
        cpu_after, queued_after = cpu_counters()
        queued_us = None if queued_before is None or queued_after is None else queued_after - queued_before
        probe_us = waits[_PROBES_A_TRIAL // 2]
        trials.append(
            Trial(probe_us=probe_us, cpu_us=cpu_after - cpu_before, queued_us=queued_us, waits_us=tuple(waits))
        )
        watch.sample()
    return Process(health=watch.finish(), trials=tuple(trials))


def of_model(keywords: Mapping[str, Any], progress: Callable[[str], None]) -> Outcome:
    """`keywords` are a marker's. It is one process of an update, against an empty folder."""
    with turn(progress), tempfile.TemporaryDirectory() as empty:
        settings = Settings(mode="update", root=empty, baselines=empty, in_process=True, budget_s=_BUDGET_S)
        # Nothing is timed after this one measurement, so its kernels may be traced.
        meter = Meter(Bench(settings, Pool(progress), timing_over=True), keywords["model"], [keywords])
        meter.only_result()
    return meter.outcomes[None]
