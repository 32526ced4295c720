"""Which baselines let a test go ahead without the CPU's lock. tests/ci/test_device_lock.py has whole jobs."""

import pytest

from pytest_llmperf.records.measurement import Setup, Source
from pytest_llmperf.records.samples import Process, Trial
from pytest_llmperf.runner.waiting_tests import only_waits
from support.records import baseline


@pytest.mark.parametrize(
    ("server", "cpu_us", "goes_ahead"),
    [
        ("remote", 3000, True),
        ("remote", 50_000, False),
        ("remote", None, False),
        ("local", 0, False),
        ("started", 0, False),
    ],
)
def test_a_server_must_be_on_another_machine_and_its_client_known_to_be_idle(server, cpu_us, goes_ahead):
    processes = (Process(trials=(Trial(cpu_us=cpu_us, waits_us=(100_000,)),)),)
    recorded = baseline(setup=Setup("openai", server=server), source=Source(connects=True), processes=processes)
    assert only_waits(recorded) is goes_ahead
