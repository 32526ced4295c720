"""Health, on a made-up /proc, clock and driver."""

import os
import sys
import tracemalloc
from types import SimpleNamespace

import psutil
import pytest

from pytest_llmperf.machine import health, kernel_files, nvml
from pytest_llmperf.machine.cores import usable_cores
from pytest_llmperf.machine.health import HealthWatch

STRANGER = 2**22 + 1  # Above any real process id.


class Machine:
    """Four cores, of which the process may use two."""

    def __init__(self, root, monkeypatch):
        self._root = root
        self.now_s = self.own_s = 0.0
        self.cores = [SimpleNamespace(user=1.0, system=0.0, nice=0.0, steal=0.0) for _ in range(4)]
        monkeypatch.setattr(kernel_files, "PROC", root / "proc")
        monkeypatch.setattr(kernel_files, "CGROUPS", root / "cgroup")
        monkeypatch.setattr(health, "time", SimpleNamespace(monotonic=lambda: self.now_s))
        monkeypatch.setattr(health.process_trees, "cpu_s", lambda tree: self.own_s if psutil.Process() in tree else 0.0)
        monkeypatch.setattr(health.psutil, "cpu_times", lambda percpu: self.cores)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)

    def write(self, files):
        for name, text in files.items():
            (self._root / name).parent.mkdir(parents=True, exist_ok=True)
            (self._root / name).write_text(text)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        pytest.param({}, 2, id="no control group"),
        pytest.param({"proc/self/cgroup": "0::/\n", "cgroup/cpu.max": "max 100000\n"}, 2, id="no quota"),
        pytest.param({"proc/self/cgroup": "0::/\n", "cgroup/cpu.max": "50000 100000\n"}, 1, id="half a core"),
        pytest.param({"proc/self/cgroup": "0::/\n", "cgroup/cpu.max": "800000 100000\n"}, 2, id="above the affinity"),
        pytest.param(
            {"proc/self/cgroup": "0::/a/b\n", "cgroup/a/b/cpu.max": "200 100\n", "cgroup/a/cpu.max": "100 100\n"},
            1,
            id="the parent's is tighter",
        ),
        pytest.param(
            {
                "proc/self/cgroup": "3:cpuset:/\n2:cpu,cpuacct:/docker/f00\n",
                "cgroup/cpu/cpu.cfs_quota_us": "100000\n",
                "cgroup/cpu/cpu.cfs_period_us": "100000\n",
            },
            1,
            id="version 1 in a container",
        ),
    ],
)
def test_usable_cores(machine, files, expected):
    machine.write(files)
    assert usable_cores() == expected


@pytest.mark.skipif(sys.platform == "win32", reason="the page size comes from sysconf")
def test_counters_are_read_over_the_trials_only(machine):
    def counters(pressure_us, periods, stalled, swapped_pages):
        return {
            "proc/pressure/cpu": f"some avg10=9.00 total={pressure_us}\nfull avg10=0.00 total=1\n",
            "cgroup/cpu.stat": f"nr_periods {periods}\nnr_throttled {stalled}\n",
            "proc/vmstat": f"pswpin {swapped_pages}\npswpout 5\n",
        }

    machine.write({"proc/self/cgroup": "0::/\n", "cgroup/cpu.max": "200 100\n", **counters(7_000_000, 100, 90, 10**6)})
    watch = HealthWatch(threads=8, on_gpu=False)
    machine.now_s, machine.own_s = 10.0, 12.0
    machine.cores[0].user += 10
    machine.cores[1].nice += 7
    machine.cores[1].steal += 3
    machine.cores[3].user += 10
    assert watch.finish().swapping is False
    machine.write(counters(9_000_000, 200, 115, 2 * 10**6))
    found = watch.finish()
    assert (found.cores, found.threads, found.other_cores, found.stolen_cores) == (2, 8, 0.5, 0.3)
    assert (found.cpu_pressure, found.quota_stall, found.swapping) == (0.2, 0.25, True)


@pytest.mark.parametrize(("elapsed_s", "user_s"), [(0.02, 1.0), (10.0, 0.0)], ids=["too short", "a sandbox's zeros"])
def test_unknown_stays_unknown(machine, elapsed_s, user_s):
    for core in machine.cores:
        core.user = user_s
    watch = HealthWatch(threads=None, on_gpu=False)
    machine.now_s = elapsed_s
    found = watch.finish()
    assert (found.other_cores, found.cpu_pressure, found.quota_stall, found.swapping) == (None,) * 4
    assert (found.gpu_users, found.gpu_throttle, found.power_limit_w) == (None,) * 3


@pytest.fixture
def untraced(monkeypatch):
    """Hides the coverage tool or debugger that may be watching this very test."""
    hooks = SimpleNamespace(gettrace=lambda: None, getprofile=lambda: None, modules=sys.modules)
    monkeypatch.setattr(health, "sys", hooks)
    return hooks


def test_a_tracer_is_named_even_if_it_has_gone_by_the_end(machine, untraced):
    watch = HealthWatch(threads=None, on_gpu=False)
    assert watch.finish().tracer is None
    untraced.getprofile = lambda: pytest.approx
    watch.sample()
    untraced.getprofile = lambda: None
    assert watch.finish().tracer == "_pytest"


def test_tracers_without_a_hook(machine, untraced, monkeypatch):
    machine.write({"proc/self/status": "Name:\tpython\nTracerPid:\t4242\n"})
    assert HealthWatch(threads=None, on_gpu=False).finish().tracer == "ptrace"
    monkeypatch.setattr(tracemalloc, "is_tracing", lambda: True)
    assert HealthWatch(threads=None, on_gpu=False).finish().tracer == "tracemalloc"
    untraced.monitoring = SimpleNamespace(DEBUGGER_ID=0, COVERAGE_ID=1, PROFILER_ID=2, get_tool={1: "coverage.py"}.get)
    assert HealthWatch(threads=None, on_gpu=False).finish().tracer == "coverage.py"


@pytest.fixture
def gpus(monkeypatch):
    state = SimpleNamespace(pids={"a": None, "b": None}, throttles={"a": set(), "b": set()})
    monkeypatch.setattr(nvml, "visible_gpus", lambda: [nvml.Gpu(uuid, "H100", 1) for uuid in "ab"])
    monkeypatch.setattr(nvml, "compute_pids", state.pids.get)
    monkeypatch.setattr(nvml, "throttle_reasons", state.throttles.get)
    monkeypatch.setattr(nvml, "power_limit_w", {"a": 700, "b": 300}.get)
    return state


@pytest.mark.parametrize(
    ("pids", "expected"),
    [
        pytest.param(lambda: {"a": {os.getpid(), STRANGER}}, 1, id="a neighbour"),
        pytest.param(lambda: {"a": {os.getpid(), os.getppid()}}, 0, id="the waiting parent"),
        pytest.param(lambda: {"a": {os.getpid()}, "b": {STRANGER}}, 0, id="on another GPU"),
        pytest.param(lambda: {"a": {STRANGER}}, None, id="ids from outside a container"),
        pytest.param(lambda: {"a": set()}, None, id="an empty list"),
    ],
)
def test_other_gpu_users(gpus, pids, expected):
    watch = HealthWatch(threads=None, on_gpu=True)
    gpus.pids.update(pids())
    watch.sample()
    assert watch.finish().gpu_users == expected


def test_only_lasting_throttles_of_the_gpu_in_use_count(gpus):
    gpus.pids["a"], gpus.throttles["b"] = {os.getpid()}, {"power brake"}
    watch = HealthWatch(threads=None, on_gpu=True)
    for reasons in ({"power cap"}, {"heat"}, {"heat"}, set()):
        gpus.throttles["a"] = reasons
        watch.sample()
    found = watch.finish()
    assert (found.gpu_throttle, found.power_limit_w) == (("heat",), 700)


@pytest.mark.gpu
def test_health_on_a_real_gpu():
    torch = pytest.importorskip("torch")
    torch.ones(1, device="cuda").item()
    watch = HealthWatch(threads=None, on_gpu=True)
    watch.sample()
    found = watch.finish()
    assert found.gpu_throttle is not None
    assert 10 < found.power_limit_w < 5000
