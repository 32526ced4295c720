"""The CPU's use over a run. Our own load makes threads wait too, so only what other programs took counts as lost."""

import os
from collections.abc import Sequence

import psutil
from msgspec.structs import replace

from pytest_llmperf.machine import cpu_use, probe, process_trees
from pytest_llmperf.machine.energy import EnergyMeter
from pytest_llmperf.machine.health import HealthWatch
from pytest_llmperf.records.samples import Health, Trial

# Neighbours cost nothing while under this share of the cores is busy.
_ROOM_LEFT = 0.7
_MOST_LOST = 0.9
# The probe blocks the loop for milliseconds, so it runs only before and after the load, this many times each.
_PROBES = 9


class Usage:
    def __init__(self, server: Sequence[psutil.Process], meter: EnergyMeter | None, *, on_gpu: bool) -> None:
        self._probes = [probe.host_probe_us() for _ in range(_PROBES)]
        ours = set(process_trees.of(os.getpid()))
        self._server_ids, self._strangers = [each.pid for each in server], [each for each in server if each not in ours]
        self._watch = HealthWatch(threads=None, on_gpu=on_gpu)
        self._meter, self._metered = meter, meter.read() if meter else None
        self._start = probe.now(), cpu_use.read(self._server_ids), process_trees.cpu_s(self._strangers)

    def stop(self) -> None:
        self._watch.sample()
        health = self._watch.finish()
        wall_s = max(probe.now() - self._start[0], 1e-6)
        used = self._meter.since(self._metered) if self._meter else None
        self._milliwatts = None if used is None else used / wall_s
        use = cpu_use.between(self._start[1], cpu_use.read(self._server_ids), round(wall_s * 1e6))
        self._own, self._inferred_us = use.cpu_us / 1e6 / wall_s, None if use.inferred_us is None else 0
        strangers = max(0.0, process_trees.cpu_s(self._strangers) - self._start[2]) / wall_s
        others = health.other_cores and round(max(0.0, health.other_cores - strangers), 2)
        self.health: Health = replace(health, other_cores=others)
        cores = health.cores or 1
        crowding = min(max(((self._own + (others or 0)) / cores - _ROOM_LEFT) / (1 - _ROOM_LEFT), 0), 1)
        self._lost = min(crowding * min(self._own, 1) * (others or 0) / cores, _MOST_LOST)
        self._probes += [probe.host_probe_us() for _ in range(_PROBES)]

    def charged_to(self, slices: Sequence[Trial]) -> list[Trial]:
        found = []
        for place, trial in enumerate(slices):
            probes = self._probes[2 * _PROBES * place // len(slices) : 2 * _PROBES * (place + 1) // len(slices)]
            queued_us = round(self._lost * trial.whole_us)
            cpu_us = min(round(self._own * trial.whole_us), trial.whole_us - queued_us)
            use = cpu_use.Use(cpu_us, queued_us, self._inferred_us)
            if self._milliwatts and trial.under_load:
                trial = replace(trial, millijoules=round(self._milliwatts * trial.under_load.seconds))
            found.append(replace(trial, probe_us=sorted(probes)[len(probes) // 2], **use._asdict()))
        return found
