"""Measuring with no project and no baseline, for `llmperf doctor`."""

import re
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from pytest_llmperf.environments.environment import Environment
from pytest_llmperf.machine import cpu_use, device_lock, nvml
from pytest_llmperf.machine.health import HealthWatch
from pytest_llmperf.machine.probe import host_probe_us
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import Packages
from pytest_llmperf.records.samples import Process, Trial
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.runner.baselines import Baselines
from pytest_llmperf.runner.loop import Loop
from pytest_llmperf.runner.messages import Job
from pytest_llmperf.runner.plan import Plan
from pytest_llmperf.runner.progress import Tell
from pytest_llmperf.runner.settings import Settings
from pytest_llmperf.runner.sides import Side
from pytest_llmperf.runner.workers import ending_as_on_ctrl_c, only_progress

# Long enough to meet a neighbour that works in bursts.
_WATCH_S = 2.0
_PROBES_A_TRIAL = 10
_BUDGET_S = 4.0
_TEST = """\
from math import inf
import pytest

@pytest.fixture(scope="session", autouse=True)
def before():
    try:
        exec({before!a}, {{}})
    except Exception as error:
        pytest.fail(f"--before failed with {{type(error).__name__}}: {{error}}. Correct the code.", pytrace=False)

@pytest.mark.llmperf(**{keywords!a})
def test_model(llmperf):
    llmperf.measure()
"""
_ONLY_OUR_PLUGIN = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}


def of_machine(progress: Tell) -> Process:
    """Times the host probe as if it were a test, with the same checks of the machine's health."""
    with device_lock.held(progress):
        return _probe()


def _probe() -> Process:
    watch, trials = HealthWatch(threads=None, on_gpu=bool(nvml.visible_gpus())), []
    end = time.monotonic() + _WATCH_S
    while time.monotonic() < end:
        before, waits = cpu_use.read(), sorted(host_probe_us() for _ in range(_PROBES_A_TRIAL))
        use = cpu_use.between(before, cpu_use.read(), sum(waits))
        trials.append(Trial(probe_us=waits[_PROBES_A_TRIAL // 2], waits_us=tuple(waits), **use._asdict()))
        watch.sample()
    return Process(health=watch.finish(), trials=tuple(trials))


def of_model(keywords: Mapping[str, Any], before: str, progress: Tell) -> tuple[Outcome, Packages]:
    """One process of a test whose marker has these `keywords`. The code in `before` runs ahead of it."""
    with ending_as_on_ctrl_c(), device_lock.held(progress), tempfile.TemporaryDirectory() as folder:
        Path(folder, "pytest.ini").touch()
        Path(folder, "test_model.py").write_text(_TEST.format(before=before, keywords=dict(keywords)), "ascii")
        settings = Settings(root=folder, baselines=folder, processes=1, budget_s=_BUDGET_S)
        plan = Plan(settings, records=True, uses_baselines=False)
        here = Environment.current()
        side = Side(here.with_variables(_ONLY_OUR_PLUGIN))
        job = Job(("-p", "pytest_llmperf.plugin", folder))
        (ended,) = Loop(plan, Baselines(settings), side, job, only_progress(progress)).run(
            ["test_model.py::test_model"]
        )
    if not ended.finished.passed:
        raise InputError(re.sub(r"^(pytest_llmperf\.\w+|Failed|Skipped): ", "", str(ended.finished.why)))
    (outcome,), name = ended.outcomes, keywords["model"]
    measurement = msgspec.structs.replace(outcome.measurement, id=name, source=None)
    return msgspec.structs.replace(outcome, id=name, measurement=measurement), ended.packages
