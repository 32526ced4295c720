"""A conftest.py that prints where a run's time went, going by the latest order that pytest gave a worker."""

import json
import sys
import time
from collections import Counter

STAGES = {
    "Job": "starting",
    "FirstCall": "first calls",
    "WarmUp": "warm-up",
    "Go": "trials",
    "Stop": "memory, new lengths and answers",
    "Pooled": "counting",
    "Decision": "ending",
}
spent_s, latest = Counter(), ["starting", time.monotonic()]


def note(stage):
    spent_s[latest[0]] += time.monotonic() - latest[1]
    latest[:] = stage or latest[0], time.monotonic()


def pytest_configure(config):
    if not config.pluginmanager.has_plugin("llmperf-worker"):
        from pytest_llmperf.runner.worker_process import WorkerProcess

        def send(self, order, send=WorkerProcess.send):
            note(STAGES.get(type(order).__name__))
            send(self, order)

        WorkerProcess.send = send
        config.add_cleanup(lambda: (note(None), print("stages:", json.dumps(spent_s), file=sys.stderr)))
