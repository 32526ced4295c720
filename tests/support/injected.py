"""A clock and a machine that tests control, so that a verdict is the same on any host.

A sample project loads this as a plugin. Its tests build streams with `stream()`, and environment variables make
them slower, as a bump would: FIRST and DECODE multiply the waits, HOST slows the whole machine, and UNLUCKY
multiplies the waits in the first process alone.
"""

import asyncio
import os
import selectors
from pathlib import Path

import pytest

from pytest_llmperf.machine import cpu_use, health, probe
from pytest_llmperf.measure import event_loop
from pytest_llmperf.records.samples import Health

_LINE_BYTES = 10
_now = 0.0


def now():
    return _now


def sleep(seconds):
    global _now
    _now += seconds


def stream(first_s=0.1, gap_s=0.02, count=16):
    unlucky = _factor("UNLUCKY") if processes_so_far() <= 1 else 1
    for token in range(count):
        sleep((gap_s * _factor("DECODE") if token else first_s * _factor("FIRST")) * _factor("HOST") * unlucky)
        yield token


def install(monkeypatch):
    monkeypatch.setattr(probe, "now", now)
    monkeypatch.setattr(probe, "host_probe_us", lambda: round(5000 * _factor("HOST")))
    monkeypatch.setattr(cpu_use, "read", lambda *_: cpu_use.Reading(round(_now * 1e9), {"1": (round(_now * 1e9), 0)}))
    monkeypatch.setattr(health.HealthWatch, "finish", lambda _: Health())


class _Skipping(selectors.DefaultSelector):
    def select(self, timeout=None):
        sleep(timeout or 0)
        return super().select(None if timeout is None else 0)


def skip_waits(monkeypatch):
    """Async code then runs on this clock too, so `asyncio.sleep` takes no real time."""
    loop = asyncio.SelectorEventLoop(_Skipping())
    loop.time = now
    monkeypatch.setattr(event_loop, "_loop", lambda: loop)
    return loop


def processes_so_far():
    """By the log's size: two sides that both read and write a file could not run together."""
    log = Path("processes.log")
    return log.stat().st_size // _LINE_BYTES if log.exists() else 0


def pytest_configure():
    install(pytest.MonkeyPatch())


@pytest.hookimpl(wrapper=True)
def pytest_collection_finish(session):
    yield
    worker = session.config.pluginmanager.get_plugin("llmperf-worker")
    if worker and worker.job.tests:
        with Path("processes.log").open("a") as log:
            print(f"{os.getpid():{_LINE_BYTES - 1}}", file=log)


def _factor(name):
    return float(os.environ.get(name, 1))
