"""Processes from a host whose noise is known, and slowdowns made by arithmetic."""

import math
from dataclasses import dataclass
from statistics import median

import numpy as np
from msgspec.structs import replace

from pytest_llmperf.judge.rule import judge
from pytest_llmperf.records.metrics import METRICS, resolve_tolerances
from pytest_llmperf.records.samples import Process, Trial
from pytest_llmperf.records.verdicts import Judgement
from pytest_llmperf.runner import pacing

DEFAULTS = resolve_tolerances()
OF_A_STREAM = [name for name, metric in METRICS.items() if "stream" in metric.kinds]


@dataclass
class Host:
    """Makes 20 ms tokens. Spreads are standard deviations of logarithms."""

    seed: int = 0
    between: float = 0.01
    """Process noise that the probe does not see."""
    wander: float = 0.01
    """Of the host's speed, which it does see."""
    share: float = 1.0
    """By how much the work follows the host's speed."""
    token_jitter: float = 0.02
    has_probe: bool = True

    def __post_init__(self) -> None:
        self._rng = np.random.default_rng(self.seed)

    def processes(self, count: int, **keywords) -> list[Process]:
        return [self._process(**keywords) for _ in range(count)]

    def _process(
        self, *, slowness=1.0, trials=10, tokens=32, cpu=None, queued=None, inferred=None, **fields
    ) -> Process:
        """`slowness` is the host's. `cpu`, `queued` and `inferred` are shares of each trial's time."""
        normal = self._rng.normal
        offset, level = normal(0, self.between), np.log(slowness) + normal(0, self.wander)
        made = []
        for speed in normal(level, self.wander / 2, trials):
            waits = 20_000 * np.exp(offset + self.share * speed + self._rng.exponential(self.token_jitter, tokens))
            made.append(
                Trial(
                    waits_us=tuple(map(round, waits)),
                    probe_us=round(5_000 * np.exp(speed + normal(0, 0.01))) if self.has_probe else None,
                    cpu_us=None if cpu is None else round(cpu * waits.sum()),
                    queued_us=None if queued is None else round(queued * waits.sum()),
                    inferred_us=None if inferred is None else round(inferred * waits.sum()),
                )
            )
        return Process(trials=tuple(made), **fields)


def rewritten(process: Process, change) -> Process:
    """With `change(waits, trial number)` for the waits of each trial."""
    trials = (
        replace(trial, waits_us=tuple(map(round, change(list(trial.waits_us), number))))
        for number, trial in enumerate(process.trials)
    )
    return replace(process, trials=tuple(trials))


def slowed(process: Process, *, first: float = 1.0, decode: float = 1.0, stall: float = 0.0) -> Process:
    """`stall` is a wait before the second token, in tokens. CPU time and the wait for a core grow in step."""

    def change(waits, _):
        later = [wait * decode for wait in waits[1:]]
        if stall:
            later[0] += stall * median(later)
        return [waits[0] * first, *later]

    def busier(before: Trial, after: Trial) -> Trial:
        factor = sum(after.waits_us) / sum(before.waits_us)
        times = {name: round(us * factor) for name in ("cpu_us", "queued_us") if (us := getattr(before, name))}
        return replace(after, **times)

    return replace(process, trials=tuple(map(busier, process.trials, rewritten(process, change).trials)))


def paced(process: Process, is_clear=None) -> Process:
    """The trials that a run would have kept. Time is up when the process has no more."""
    taken = []

    def clock():
        return 0 if len(taken) < len(process.trials) else math.inf

    wishes = pacing.alone(count=None, budget_s=1e6, is_clear=is_clear, clock=clock)
    try:
        next(wishes)
        while True:
            taken.append(process.trials[len(taken)])
            wishes.send(taken[-1])
    except StopIteration as end:
        return replace(process, trials=tuple(trial for place, trial in enumerate(taken) if place not in end.value))


def in_rounds(baseline: list[Process], run: list[Process], tolerances=DEFAULTS, **keywords) -> tuple[Judgement, int]:
    """As a check does it: trials until a look is clear, and one more process for a suspect. Also gives how many."""
    taken, looks = [], {}

    def judged(process: Process, trials) -> Judgement:
        key = (len(taken), *map(id, trials))
        if key not in looks:
            looks[key] = judge(baseline, [*taken, replace(process, trials=tuple(trials))], tolerances, **keywords)
        return looks[key]

    for process in run:
        kept = paced(process, lambda trials, process=process: not judged(process, trials).suspect)
        judgement = judged(process, kept.trials)
        taken.append(kept)
        if not judgement.suspect:
            break
    return judgement, len(taken)


def of_a_callable(process: Process, kept_bytes: int) -> Process:
    """With what the metrics of a callable need."""
    trials = tuple(replace(trial, reasoning=0, tail_us=0) for trial in process.trials)
    return replace(process, trials=trials, kept_bytes=kept_bytes, audio_s=1.0)
