"""The one table of metrics. The result, the gate and every report loop over it, so a metric is added by one row."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from pytest_llmperf.records.errors import InputError, unknown_name
from pytest_llmperf.records.measurement import Kind, Measurement
from pytest_llmperf.records.samples import Process, Trial
from pytest_llmperf.records.slow_calls import slowest_quarter_s
from pytest_llmperf.records.work import PHASES, Phase

Tolerances = Mapping[str, float]
"""The gated metrics, each with the share by which its cost may grow."""
Place = Literal["summary", "junit", "race", "doctor"]
"""The reports that have room for only some metrics. The summary is each table, the trend and the benchmark action."""

# No engine makes a token this quickly, so whatever follows the first token so closely came with it.
_WITH_FIRST_US = 50
# Output that arrives within this span was buffered, and says nothing about decoding.
_SHORTEST_DECODE_US = 1_000
# A reader that loses its core splits a burst, but not into more parts than this.
_MOST_PAUSES = 3
_A_TOLERANCE = "A tolerance, alone or in a dict by metric,"


@dataclass(frozen=True, kw_only=True)
class Metric:
    """It has one formula, `of_trial` or `of_processes`, which gives `None` for a figure that is unknown."""

    title: str
    unit: Literal["seconds", "rate", "bytes"]
    """More is better only for a rate, whose cost is the time per token. Bytes repeat exactly, and have no noise."""
    of_trial: Callable[[Process, Trial], float | None] | None = None
    of_processes: Callable[[Sequence[Process]], float | None] | None = None
    floor: float
    """A change of cost must pass both this amount and the tolerance."""
    tolerance: float | None = None
    """Without one, the metric is gated only if the user gives one."""
    takes_bare_tolerance: bool = False
    """A tolerance that names no metric replaces this one's. Of the other timings it replaces those that it exceeds."""
    follows: tuple[str, ...] = ()
    """Its change is no news where one of these moved about as much."""
    kinds: tuple[Kind, ...] = ("stream",)
    ungated_in: tuple[Kind, ...] = ()
    phases: tuple[Phase, ...] = ()
    """Where to look for the causes of a slowdown."""
    waits: slice | None = None
    """The waits that the cost adds up, so that the rule can read each token at its quickest."""
    assumed_jitter: float = 0.06
    """From trial to trial, where there are too few to show it."""
    shown_in: tuple[Place, ...] = get_args(Place)
    counts: str | None = None
    """What a rate counts, if not the measurement's output."""
    comparatives: tuple[str, str] = ("faster", "slower")
    gives_way_to: str | None = None
    """In a summary, for a measurement that has that metric."""
    series: str | None = None
    """In place of the title in github-action-benchmark, which keeps a history by name."""

    def value(self, processes: Sequence[Process]) -> float | None:
        """The figure shown. For a formula of trials, the median over processes of each one's median."""
        if of_trial := self.of_trial:
            return _median(_of_most([of_trial(each, trial) for trial in each.trials]) for each in processes)
        return self.of_processes(processes) if self.of_processes and processes else None


def decode_waits_us(trial: Trial) -> tuple[int, ...]:
    """The waits for the tokens that came after the first token's burst. Empty if there is no decode speed."""
    waits = trial.waits_us
    span_us = sum(waits) - waits[0]
    if span_us < _SHORTEST_DECODE_US:
        return ()
    if span_us - (trial.queued_us or 0) < _SHORTEST_DECODE_US and len(bunches(trial)) - 1 <= most_pauses(len(waits)):
        return ()
    with_first, elapsed = 1, waits[1]
    while elapsed <= _WITH_FIRST_US:
        with_first += 1
        elapsed += waits[with_first]
    return waits[with_first:]


def most_pauses(tokens: int) -> int:
    return min(_MOST_PAUSES, tokens // 8)


def bunches(trial: Trial) -> list[int]:
    """How many tokens came at each moment at which any came."""
    starts = [place for place, wait in enumerate(trial.waits_us) if not place or wait > _WITH_FIRST_US]
    return [later - earlier for earlier, later in pairwise([*starts, len(trial.waits_us)])]


def answer_time(_: Process, trial: Trial) -> float | None:
    if trial.reasoning is None or trial.reasoning >= len(trial.waits_us):
        return None
    return sum(trial.waits_us[: trial.reasoning + 1]) / 1e6


def decode_speed(process: Process, trial: Trial) -> float | None:
    return _rate(process.batch_size * len(decode_waits_us(trial)), sum(trial.waits_us) - trial.waits_us[0])


def speeds_by_depth(processes: Sequence[Process]) -> dict[int, float]:
    """A sweep's tokens a second by rising depth: the median over the processes that reached it."""
    found = defaultdict(list)
    for process in processes:
        for trial in process.trials:
            if trial.depth is not None and (speed := decode_speed(process, trial)):
                found[trial.depth].append(speed)
    return {depth: median(found[depth]) for depth in sorted(found)}


def unseen_penalties(processes: Sequence[Process]) -> list[float]:
    """For each trial at new lengths, a token's time over that in its repeat."""

    def token_us(trial: Trial) -> float | None:
        waits = sorted(decode_waits_us(trial))
        return waits[len(waits) // 4] if waits else None  # The lower quartile, since noise only adds time.

    pairs = (zip(process.unseen, process.seen_again, strict=False) for process in processes)
    times = [(token_us(first), token_us(again)) for each in pairs for first, again in each]
    return [first / again for first, again in times if first and again]


def waits_by_position(trials: Sequence[Trial]) -> NDArray[np.float64]:
    """Microseconds, with a row for each trial and a column for each token.

    Where outputs differ in length, only positions that most trials reached count, and only those
    trials: a median of one or two waits would be mostly noise.
    """
    length = sorted(len(trial.waits_us) for trial in trials)[(len(trials) - 1) // 2]
    return np.array([trial.waits_us[:length] for trial in trials if len(trial.waits_us) >= length], dtype=np.float64)


def longest_gap(processes: Sequence[Process]) -> tuple[float, int] | tuple[None, None]:
    """Of tokens 2 to N, the longest median wait in seconds, and that token's position counted from 1."""
    waits = waits_by_position([trial for process in processes for trial in process.trials])
    if waits.shape[1] < 2:
        return None, None
    gaps = np.median(waits[:, 1:], axis=0)
    return float(gaps.max()) / 1e6, int(gaps.argmax()) + 2


def _rate(tokens: int | None, elapsed_us: int) -> float | None:
    return tokens * 1e6 / elapsed_us if tokens and elapsed_us else None


def _median(values: Iterable[float | None]) -> float | None:
    known = [each for each in values if each is not None]
    return median(known) if known else None


def _of_most(values: Sequence[float | None]) -> float | None:
    """What only a few trials show is an accident of theirs."""
    return _median(values) if 2 * values.count(None) <= len(values) else None


METRICS = {
    "ttft_s": Metric(
        title="first token",
        unit="seconds",
        of_trial=lambda _, trial: trial.waits_us[0] / 1e6,
        floor=1e-3,
        tolerance=0.05,
        takes_bare_tolerance=True,
        phases=("prefill",),
    ),
    "tokens_per_second": Metric(
        title="decode",
        unit="rate",
        of_trial=decode_speed,
        floor=5e-5,
        tolerance=0.05,
        takes_bare_tolerance=True,
        kinds=("stream", "sweep"),
        phases=("decode",),
        waits=slice(1, None),
        series="time per token",
    ),
    "token_gap_s": Metric(
        title="longest gap",
        unit="seconds",
        of_processes=lambda processes: longest_gap(processes)[0],
        floor=5e-3,
        tolerance=0.50,
        follows=("tokens_per_second",),
        kinds=("stream", "sweep"),
        ungated_in=("sweep",),
        phases=("decode",),
        assumed_jitter=0.3,
        shown_in=("junit",),
        comparatives=("shorter", "longer"),
    ),
    "answer_s": Metric(
        title="answer",
        unit="seconds",
        of_trial=answer_time,
        floor=1e-3,
        tolerance=0.05,
        takes_bare_tolerance=True,
        follows=("ttft_s", "tokens_per_second"),
        phases=PHASES,
        shown_in=("junit",),
        comparatives=("sooner", "later"),
    ),
    "latency_s": Metric(
        title="latency",
        unit="seconds",
        of_trial=lambda _, trial: sum(trial.waits_us) / 1e6,
        floor=1e-3,
        phases=PHASES,
        waits=slice(None),
        shown_in=("summary", "race"),
        gives_way_to="call_s",
    ),
    "call_s": Metric(
        title="whole call",
        unit="seconds",
        of_trial=lambda _, trial: None if trial.tail_us is None else trial.seconds,
        floor=1e-3,
        tolerance=0.05,
        takes_bare_tolerance=True,
        follows=("ttft_s", "tokens_per_second"),
        phases=PHASES,
        shown_in=("summary", "junit"),
    ),
    "slow_calls_s": Metric(
        title="slow calls",
        unit="seconds",
        of_processes=slowest_quarter_s,
        floor=5e-3,
        tolerance=0.50,
        follows=("call_s",),
        assumed_jitter=0.3,
        shown_in=("junit",),
    ),
    "peak_memory_bytes": Metric(
        title="peak memory",
        unit="bytes",
        of_processes=lambda processes: _median(each.memory.peak_bytes for each in processes if each.memory),
        floor=16 * 2**20,
        tolerance=0.05,
        kinds=("stream", "sweep"),
        comparatives=("lower", "higher"),
    ),
    "kept_bytes": Metric(
        title="kept by each call",
        unit="bytes",
        of_processes=lambda processes: _median(each.kept_bytes for each in processes),
        floor=2**20,
        tolerance=0.0,
        shown_in=("junit",),
        comparatives=("less", "more"),
    ),
    "unseen_tokens_per_second": Metric(
        title="decode at new lengths",
        unit="rate",
        of_processes=lambda processes: _median(
            _median(decode_speed(process, trial) for trial in process.unseen) for process in processes
        ),
        floor=5e-5,
        tolerance=0.25,
        kinds=("stream", "sweep"),
        ungated_in=("sweep",),
        shown_in=("doctor",),
    ),
    "end_to_end_tokens_per_second": Metric(
        title="end to end",
        unit="rate",
        of_trial=lambda process, trial: _rate(process.batch_size * len(trial.waits_us), sum(trial.waits_us)),
        floor=5e-5,
        phases=PHASES,
        waits=slice(None),
        shown_in=(),
    ),
    "prefill_tokens_per_second": Metric(
        title="prefill",
        unit="rate",
        of_trial=lambda process, trial: _rate(process.prompt_tokens, trial.waits_us[0]),
        floor=0.0,
        phases=("prefill",),
        shown_in=(),
        counts="tokens",
    ),
    "load_s": Metric(
        title="load",
        unit="seconds",
        of_processes=lambda processes: _median(each.load_s for each in processes),
        floor=0.05,
        kinds=("stream", "sweep"),
        ungated_in=("sweep",),
        assumed_jitter=0.1,
        shown_in=(),
    ),
    "first_call_s": Metric(
        title="first call",
        unit="seconds",
        of_processes=lambda processes: _median(each.first_call_s for each in processes),
        floor=1e-3,
        kinds=("stream", "sweep"),
        ungated_in=("sweep",),
        assumed_jitter=0.1,
        shown_in=(),
    ),
}


def metrics_in(place: Place) -> dict[str, Metric]:
    return {name: metric for name, metric in METRICS.items() if place in metric.shown_in}


def value(name: str, measurement: Measurement) -> float | None:
    return METRICS[name].value(measurement.processes) if measurement.kind in METRICS[name].kinds else None


def summarize(measurement: Measurement) -> dict[str, float | None]:
    return {name: value(name, measurement) for name in METRICS}


def resolve_tolerances(*layers: object) -> dict[str, float]:
    """The defaults, overridden metric by metric by the user's settings. The first layer wins; `None` is unset."""
    defaults = {name: metric.tolerance for name, metric in METRICS.items() if metric.tolerance is not None}
    return override_tolerances(defaults, *layers)


def override_tolerances(tolerances: Tolerances, *layers: object) -> dict[str, float]:
    resolved = dict(tolerances)
    for layer in reversed(layers):
        if isinstance(layer, Mapping):
            for name, value in layer.items():
                if name not in METRICS:
                    raise unknown_name("metric in tolerance:", str(name), METRICS)
                resolved[name] = parse_share(value, _A_TOLERANCE)
            # A whole would else forbid what its parts have just been allowed.
            for name in (name for name in resolved.keys() - layer.keys() if METRICS[name].takes_bare_tolerance):
                resolved[name] = max(resolved[each] for each in (name, *layer.keys() & METRICS[name].follows))
        elif layer is not None:
            bare = parse_share(layer, _A_TOLERANCE)
            for name, metric in METRICS.items():
                is_wider = metric.unit != "bytes" and metric.tolerance is not None and bare > metric.tolerance
                resolved |= {name: bare} if metric.takes_bare_tolerance or is_wider else {}
    return resolved


def parse_share(value: object, what: str) -> float:
    match = re.fullmatch(r"\s*(\d{1,6}(?:\.\d*)?|\.\d+)\s*%\s*", value) if isinstance(value, str) else None
    if not match:
        raise InputError(f'{what} is a string with a percent sign, such as "5%"; {value!r:.60} is not.')
    return float(match[1]) / 100
