"""Processes from a host whose noise is known, and slowdowns made by arithmetic."""

from dataclasses import dataclass
from statistics import median

import numpy as np
from msgspec.structs import replace

from pytest_llmperf.records.measurement import Machine
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.samples import Process, Trial

NO_GPU = Machine(cpu="Xeon", cores=2)
OF_A_STREAM = [name for name, metric in METRICS.items() if "stream" in metric.kinds]
# The others have tests of their own.
BY_THE_COMMON_RULE = [name for name in OF_A_STREAM if name not in ("slow_calls_s", "answer_drift")]
BY_THE_COMMON_RULE = [name for name in BY_THE_COMMON_RULE if not METRICS[name].noise]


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


def made_up(seed=0, *, between=0.013, jitter=0.02, turns=9, in_turns=True, first=1.0, decode=1.0, tails=None, **fields):
    """Pairs without end. Each process has its own level for the first token, and for the two of 20 ms that follow.

    `between` and `jitter` are standard deviations of logarithms, for a process and for a trial. The new side is slowed
    by `first` and `decode`. Sides `in_turns` share a host whose speed varies by 30% from turn to turn.
    With `tails`, the jitter is Student's of so many degrees of freedom.
    """
    rng = np.random.default_rng(seed)
    normal = rng.normal

    def process(host, factors):
        noise = jitter * rng.standard_t(tails, (turns, 2)) if tails else normal(0, jitter, (turns, 2))
        waits = 20_000 * np.exp(host + normal(0, between, 2) + noise) * factors
        trials = (
            Trial(turn=turn if in_turns else None, waits_us=(5 * round(one), round(two), round(two)))
            for turn, (one, two) in enumerate(waits.tolist())
        )
        return Process(trials=tuple(trials), **fields)

    while True:
        host = normal(0, 0.3 * in_turns, (turns, 1))
        yield process(host, (1, 1)), process(host, (first, decode))


def of_a_callable(process: Process, kept_bytes: int) -> Process:
    """With what the metrics of a callable need."""
    trials = tuple(
        replace(trial, reasoning=0, tail_us=0, cpu_us=trial.whole_us, millijoules=trial.whole_us // 10)
        for trial in process.trials
    )
    return replace(process, trials=trials, kept_bytes=kept_bytes, audio_s=1.0, import_s=trials[0].seconds)
