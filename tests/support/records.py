"""Small records for tests that need no plugin."""

import msgspec
from msgspec.structs import replace

from pytest_llmperf.judge.outcomes import judge
from pytest_llmperf.machine.packages import digest
from pytest_llmperf.records.measurement import Machine, Measurement
from pytest_llmperf.records.metrics import resolve_tolerances
from pytest_llmperf.records.samples import Process, Trial
from pytest_llmperf.store.baseline_file import Baseline

MACHINE = Machine(cpu="Xeon (family 6, model 143)", cores=16, gpu="H100", gpu_memory_gib=80, gpu_count=1)
PACKAGES = {"torch": "2.11.0", "transformers": "4.53.3"}


def process(first_us=100_000, gap_us=20_000, count=16, trials=10, **fields):
    trial = Trial(probe_us=5000, waits_us=(first_us, *[gap_us] * (count - 1)))
    return Process(trials=(trial,) * trials, **fields)


def measurement(test_id="test_app.py::test_chat", **fields):
    usual = {"declared": {"model": "callable"}, "machine": MACHINE, "environment": digest(PACKAGES)}
    return Measurement(id=test_id, **{**usual, "processes": (process(),) * 5, **fields})


def baseline(*args, **fields):
    return Baseline.of(measurement(*args, **fields))


def verdict_when_slowed(entry, factor=100):
    """Of a run file's real times against themselves, with every wait that much longer."""
    real = msgspec.convert(entry["measurement"], Measurement)

    def slowed(process):
        trials = (replace(each, waits_us=tuple(factor * wait for wait in each.waits_us)) for each in process.trials)
        return replace(process, trials=tuple(trials))

    return judge(replace(real, processes=tuple(map(slowed, real.processes))), real, resolve_tolerances()).verdict
