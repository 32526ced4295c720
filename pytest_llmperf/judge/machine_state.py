"""The state of the machine, in words."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain

from pytest_llmperf.judge.interference import Interference, contention, new_interference
from pytest_llmperf.records.samples import Health, Process, probe_ms
from pytest_llmperf.records.units import relative

# A change of the host's speed that is worth naming.
NOTABLE_HOST = 0.10
# A delay, or a share of the time, below this is not worth a reader's attention.
_NOTABLE = 0.05
# Under half a core of other programs is an editor or a log shipper.
_NOTABLE_CORES = 0.5


def describe_machine(baseline: Sequence[Process], run: Sequence[Process]) -> str | None:
    """Such as "healthy: no other GPU user, no throttling, speed test 0.4% slower". The baseline may be empty."""
    healths = [process.health for process in run if process.health]
    found = troubles(baseline, run)
    old_ms, new_ms = probe_ms(baseline), probe_ms(run)
    if old_ms and new_ms and abs(math.log(new_ms / old_ms)) > NOTABLE_HOST:
        found.insert(0, f"it is {relative(new_ms / old_ms)} than it was (speed test {old_ms:.1f} -> {new_ms:.1f} ms)")
        new_ms = None
    then, now = worst_interference(baseline), worst_interference(run)
    found += [f"at the time of the baseline: {each.text}" for reason, each in then.items() if reason not in now]
    probe = [f"speed test {relative(new_ms / old_ms) if old_ms else f'{new_ms:.1f} ms'}"] if new_ms else []
    if found:
        return "; ".join(found + probe)
    signs = [*_good_signs(healths), *probe]
    if not signs:
        return None
    return f"{'healthy' if healths else 'health unknown'}: {', '.join(signs)}"


def is_as_it_was(baseline: Sequence[Process], run: Sequence[Process]) -> bool:
    """Whether the counters show a machine that is calm, and no slower than for the baseline."""
    old_ms, new_ms = probe_ms(baseline), probe_ms(run)
    return not (worst_interference(run, baseline) or (old_ms and new_ms and math.log(new_ms / old_ms) > NOTABLE_HOST))


def troubles(baseline: Sequence[Process], run: Sequence[Process]) -> list[str]:
    """What is wrong with the machine in this run."""
    new, present = worst_interference(run, baseline), worst_interference(run)
    return [
        *(each.text for each in new.values()),
        *(f"{each.text}, as in the baseline" for reason, each in present.items() if reason not in new),
        *_strains([process.health for process in run if process.health]),
    ]


def worst_interference(run: Sequence[Process], baseline: Sequence[Process] = ()) -> dict[str, Interference]:
    """The worst case of each kind of interference in a run, by reason, worst first."""
    found = [each for each in chain(map(contention, run), *new_interference(run, baseline)) if each]
    worst: dict[str, Interference] = {}
    for each in sorted(found, key=lambda each: (-each.delay, each.text)):
        if each.delay >= _NOTABLE:
            worst.setdefault(each.reason, each)
    return worst


def _strains(healths: Sequence[Health]) -> Iterator[str]:
    """Signs of a busy machine. They are worth reporting, but explain nothing by themselves."""
    if (cores := max((health.other_cores or 0 for health in healths), default=0)) >= _NOTABLE_CORES:
        yield f"other programs kept {cores:.1f} cores busy"
    if (cores := max((health.stolen_cores or 0 for health in healths), default=0)) >= _NOTABLE_CORES:
        yield f"the hypervisor took {cores:.1f} cores away"
    if (stall := max((health.quota_stall or 0 for health in healths), default=0)) >= _NOTABLE:
        yield f"the CPU quota ran out in {stall:.0%} of its periods"
    if crowded := [(each.threads, each.cores) for each in healths if 0 < (each.cores or 0) < (each.threads or 0)]:
        yield "{} threads share {} usable cores".format(*max(crowded))


def _good_signs(healths: Sequence[Health]) -> Iterator[str]:
    """Only what was seen in every process: unknown is not healthy."""
    if not healths:
        return
    if all(health.gpu_users == 0 for health in healths):
        yield "no other GPU user"
    if all(health.gpu_throttle == () for health in healths):
        yield "no throttling"
    elif all(health.gpu_throttle is not None for health in healths):
        yield "GPU at its power cap"
    elif all(health.other_cores is not None for health in healths):
        yield "no busy neighbour on the CPU"
