"""What the machine, and not the code, may have added to a process's times."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from pytest_llmperf.records.samples import Health, Process

# Less than this many cores of other programs or guests is the background of any machine.
_BACKGROUND_CORES = 0.1
# Waiting for a core for less than this share of the time is normal, and the jitter covers it.
_BACKGROUND_QUEUED = 0.04
# Threads that wait for each other at a barrier can be queued for longer, in sum, than the trial lasts.
_MOST_QUEUED = 0.99
# No counter says what throttling, swapping, a tracer or a shared GPU costs, so each may explain this factor.
_UNMEASURED_FACTOR = 10.0
# Being descheduled costs more than the wait itself, since the caches go cold.
_CONTENTION_FACTOR = 1.5
# While tasks wait for a core, work that we cannot see is taken to lose this share of its time.
_LOST_IN_A_CROWD = 0.8
# A GPU at full load runs into its power cap on a healthy machine.
_HARMLESS_THROTTLES = {"power cap"}


@dataclass(frozen=True)
class Interference:
    """A condition of the machine that may have slowed a process."""

    reason: str
    text: str
    delay: float
    """The logarithm of the factor by which it may have slowed the process."""
    lasting: bool = False
    """The next process will meet it too."""


def cpu_share(processes: Sequence[Process]) -> float:
    """The share of the time spent on the CPU, which bounds what a slower host can explain. 1 if unknown."""
    trials = [trial for process in processes for trial in process.trials if trial.cpu_us is not None]
    used_us = sum(trial.cpu_us or 0 for trial in trials)
    unqueued_us = sum(trial.whole_us - (trial.queued_us or 0) for trial in trials)
    return used_us / unqueued_us if used_us < unqueued_us else 1.0


def work_share(processes: Sequence[Process], *, if_unknown: float) -> float:
    """An upper bound on the share of the time that is work on this CPU, including work in programs that we cannot see.

    `if_unknown` is how many cores such programs are taken to use when the counters do not say.
    """
    hidden = fmean(if_unknown if (cores := _other_cores(each)) is None else cores for each in processes)
    return min(1.0, cpu_share(processes) + hidden)


def contention(process: Process) -> Interference | None:
    """Time lost in waiting for a core that someone else had."""
    health = process.health or Health()
    stolen = max(0.0, (health.stolen_cores or 0.0) - _BACKGROUND_CORES)
    share = min(_MOST_QUEUED, _queued_share(process, health) + (stolen * cpu_share([process]) if stolen else 0.0))
    if share < _BACKGROUND_QUEUED:
        return None
    return Interference("cpu_contended", f"threads waited for a core for {share:.0%} of the time", -math.log1p(-share))


def new_interference(run: Sequence[Process], baseline: Sequence[Process]) -> list[list[Interference]]:
    """For each process of the run, the interference that most of the baseline did not have. Contention is left out."""
    healths = [process.health for process in baseline if process.health]
    usual = Counter(each.reason for health in healths for each in _faults(health, 0))
    usual_limit_w = min((health.power_limit_w for health in healths if health.power_limit_w), default=0)
    return [
        [each for each in _faults(process.health or Health(), usual_limit_w) if 2 * usual[each.reason] <= len(healths)]
        for process in run
    ]


def delays(baseline: Sequence[Process], run: Sequence[Process]) -> tuple[list[float], list[float]]:
    """For each process of both sides, the logarithm of the largest slowdown that its counters can explain."""

    def of_contention(process: Process) -> float:
        return _CONTENTION_FACTOR * found.delay if (found := contention(process)) else 0.0

    met = zip(run, new_interference(run, baseline), strict=True)
    return [*map(of_contention, baseline)], [of_contention(each) + sum(one.delay for one in its) for each, its in met]


def crowding(process: Process) -> float:
    """The logarithm of the factor by which other programs and guests may have slowed any work on the CPU."""
    health = process.health or Health()
    others, cores = health.other_cores or 0.0, health.cores or 1
    # Without other programs, our own threads made the pressure.
    pressure = max(0.0, others + 1 - cores) if health.cpu_pressure is None else min(health.cpu_pressure, others)
    return -math.log1p(-_LOST_IN_A_CROWD * min(1.0, pressure + (health.stolen_cores or 0.0) / cores))


def _faults(health: Health, usual_limit_w: int) -> Iterator[Interference]:
    delay = math.log(_UNMEASURED_FACTOR)
    if health.tracer:
        yield Interference("tracer_active", f"a tracer is active ({health.tracer})", delay, lasting=True)
    if health.gpu_users:
        users = "another program uses" if health.gpu_users == 1 else f"{health.gpu_users} other programs use"
        yield Interference("gpu_shared", f"{users} the GPU", delay)
    if throttles := sorted(set(health.gpu_throttle or ()) - _HARMLESS_THROTTLES):
        yield Interference("gpu_throttled", f"the GPU is throttled ({', '.join(throttles)})", delay)
    if health.power_limit_w and health.power_limit_w < usual_limit_w:
        text = f"the GPU's power limit is {health.power_limit_w} W, down from {usual_limit_w} W"
        yield Interference("gpu_power_limited", text, math.log(usual_limit_w / health.power_limit_w), lasting=True)
    if health.swapping:
        yield Interference("swapping", "the machine is swapping", delay)


def _other_cores(process: Process) -> float | None:
    if process.trials[0].inferred_us is None or not process.health or process.health.other_cores is None:
        return None
    return max(0.0, process.health.other_cores - _BACKGROUND_CORES)


def _had_every_core(process: Process, health: Health) -> bool:
    if not health.cores:
        return False
    used_cores = median((trial.cpu_us or 0) / max(1, trial.whole_us) for trial in process.trials)
    return used_cores >= health.cores - _BACKGROUND_CORES


def _queued_share(process: Process, health: Health) -> float:
    if _had_every_core(process, health):
        return 0.0  # The threads can only have queued behind each other, which is the code's doing.
    shares = [trial.queued_us / max(1, trial.whole_us) for trial in process.trials if trial.queued_us is not None]
    if shares:
        return median(shares)
    if health.other_cores is None or health.cores is None:
        return 0.0
    # Only Linux counts the wait. Elsewhere, go by how many more cores were wanted than there are.
    lacking = health.other_cores + min(health.threads or 1, health.cores) - health.cores
    return max(0.0, lacking - _BACKGROUND_CORES) * cpu_share([process])
