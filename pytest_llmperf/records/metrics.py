"""The one table of metrics. The result, the gate and every report loop over it, so a metric is added by one row."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import median
from typing import Literal, get_args

from pytest_llmperf.records import new_inputs
from pytest_llmperf.records.errors import InputError, unknown_name
from pytest_llmperf.records.formulas import (
    Formula,
    answer_time,
    decode_speed,
    error_rate,
    joules_per_token,
    known_median,
    longest_gap,
    median_of_most,
    per_second,
    under_load,
)
from pytest_llmperf.records.measurement import Kind, Measurement
from pytest_llmperf.records.samples import Process, Trial
from pytest_llmperf.records.slow_calls import slowest_quarter_s
from pytest_llmperf.records.work import PHASES, Phase

Tolerances = Mapping[str, float]
"""The gated metrics, each with the share by which its cost may grow.

Before `gates()` applies them to a measurement, there can also be keys such as `call_s.ttft_s`: the tolerance that the
user gave `ttft_s`, by which the tolerance of `call_s` widens.
"""
Place = Literal["summary", "junit", "comparison", "doctor"]
"""The reports that have room for only some metrics. The summary is each table, the trend and the benchmark action."""

_A_TOLERANCE = "A tolerance, alone or in a dict by metric,"
_WHOLES, _PARTS = ("answer_s", "call_s"), ("ttft_s", "tokens_per_second")


@dataclass(frozen=True, kw_only=True)
class Metric:
    """It has one formula, `of_trial` or `of_processes`, which gives `None` for a figure that is unknown.

    A drift has none, since it takes two sides.
    """

    title: str
    unit: Literal["seconds", "rate", "ratio", "share", "bytes", "cores", "joules", "drift"]
    """More is better only for a rate, whose cost is the time per token. The tolerance of a share is in points."""
    of_trial: Formula | None = None
    of_processes: Callable[[Sequence[Process]], float | None] | None = None
    floor: float
    """A change of cost must pass both this amount and the tolerance."""
    tolerance: float | None = None
    """Without one, the metric is gated only if the user gives one, or `gates()` does."""
    takes_bare_tolerance: bool = False
    """A tolerance that names no metric, such as "10%", replaces this one's. Other timings take it only if wider."""
    follows: tuple[str, ...] = ()
    """A report does not lead with this metric if one of these changed about as much."""
    kinds: tuple[Kind, ...] = ("stream",)
    ungated_in: tuple[Kind, ...] = ()
    phases: tuple[Phase, ...] = ()
    """Where to look for the causes of a slowdown."""
    assumed_jitter: float = 0.06
    """The standard deviation from trial to trial that is assumed where there are too few trials to estimate it."""
    noise: Callable[[Process], float] | None = None
    """For a figure that a process takes once and that may be zero: how much of it can be chance.

    Such a metric is worse where the workers agree that it is.
    """
    counted_as: Callable[[Process], object] = lambda _: None
    """How a process counted it. Figures that were counted in different ways are never compared."""
    shown_in: tuple[Place, ...] = get_args(Place)
    counts: str | None = None
    """What a rate counts, if not the measurement's output."""
    comparatives: tuple[str, str] = ("faster", "slower")
    gives_way_to: str | None = None
    """A summary shows that metric instead, for a measurement that has it."""
    series: str | None = None
    """In place of the title in github-action-benchmark, which keeps a history by name."""

    @property
    def is_timing(self) -> bool:
        return self.unit not in ("bytes", "cores", "share", "drift")

    def is_comparable(self, *sides: Measurement) -> bool:
        return len({self.counted_as(each) for side in sides for each in side.processes} - {None}) < 2

    def value(self, processes: Sequence[Process]) -> float | None:
        """The figure shown. For a formula of trials, the median over processes of each one's median."""
        if of_trial := self.of_trial:
            return known_median(median_of_most([of_trial(each, trial) for trial in each.trials]) for each in processes)
        return self.of_processes(processes) if self.of_processes and processes else None


METRICS = {
    "ttft_s": Metric(
        title="first token",
        unit="seconds",
        of_trial=under_load("ttft_s", lambda _, trial: trial.waits_us[0] / 1e6),
        floor=1e-3,
        tolerance=0.05,
        takes_bare_tolerance=True,
        kinds=("stream", "load"),
        phases=("prefill",),
    ),
    "tokens_per_second": Metric(
        title="decode",
        unit="rate",
        of_trial=under_load("tokens_per_second", decode_speed),
        floor=5e-5,
        tolerance=0.05,
        takes_bare_tolerance=True,
        kinds=("stream", "sweep", "load"),
        phases=("decode",),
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
        of_trial=under_load("latency_s", lambda _, trial: sum(trial.waits_us) / 1e6),
        floor=1e-3,
        takes_bare_tolerance=True,
        follows=("ttft_s", "tokens_per_second"),
        kinds=("stream", "call", "load"),
        phases=PHASES,
        shown_in=("summary", "junit", "comparison"),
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
    "items_per_second": Metric(
        title="throughput",
        unit="rate",
        of_trial=lambda process, trial: per_second(process.items, trial.whole_us),
        floor=0.0,
        follows=("latency_s",),
        kinds=("call",),
        phases=PHASES,
        shown_in=("summary", "junit"),
        counts="items",
    ),
    "real_time_factor": Metric(
        title="real-time factor",
        unit="ratio",
        of_trial=lambda process, trial: trial.seconds / process.audio_s if process.audio_s else None,
        floor=0.0,
        follows=("ttft_s", "tokens_per_second", "latency_s"),
        kinds=("stream", "call"),
        phases=PHASES,
        shown_in=("summary", "junit"),
    ),
    "slow_calls_s": Metric(
        title="slow calls",
        unit="seconds",
        of_processes=slowest_quarter_s,
        floor=5e-3,
        tolerance=0.50,
        follows=("call_s", "latency_s"),
        kinds=("stream", "call"),
        assumed_jitter=0.3,
        shown_in=("junit",),
    ),
    "ttft_p95_s": Metric(
        title="first token p95",
        unit="seconds",
        of_trial=under_load("ttft_p95_s"),
        floor=5e-3,
        tolerance=0.25,
        follows=("ttft_s",),
        kinds=("load",),
        assumed_jitter=0.15,
        shown_in=("junit",),
    ),
    "latency_p95_s": Metric(
        title="latency p95",
        unit="seconds",
        of_trial=under_load("latency_p95_s"),
        floor=5e-3,
        tolerance=0.25,
        follows=("latency_s",),
        kinds=("load",),
        assumed_jitter=0.15,
        shown_in=("summary", "junit"),
    ),
    "token_gap_p95_s": Metric(
        title="longest gap p95",
        unit="seconds",
        of_trial=under_load("token_gap_p95_s"),
        floor=5e-3,
        tolerance=0.50,
        follows=("tokens_per_second",),
        kinds=("load",),
        assumed_jitter=0.3,
        shown_in=("junit",),
        comparatives=("shorter", "longer"),
    ),
    "requests_per_second": Metric(
        title="requests",
        unit="rate",
        of_trial=under_load("requests_per_second"),
        floor=0.0,
        tolerance=0.05,
        takes_bare_tolerance=True,
        follows=("ttft_s", "tokens_per_second", "latency_s"),
        kinds=("load",),
        shown_in=("summary", "junit"),
        counts="requests",
    ),
    "output_tokens_per_second": Metric(
        title="output",
        unit="rate",
        of_trial=under_load("output_tokens_per_second"),
        floor=0.0,
        tolerance=0.05,
        takes_bare_tolerance=True,
        follows=("ttft_s", "tokens_per_second", "latency_s", "requests_per_second"),
        kinds=("load",),
        shown_in=("junit",),
    ),
    "goodput_per_second": Metric(
        title="goodput",
        unit="rate",
        of_trial=under_load("goodput_per_second"),
        floor=0.0,
        kinds=("load",),
        shown_in=("junit",),
        counts="requests",
    ),
    "error_rate": Metric(
        title="errors",
        unit="share",
        of_processes=error_rate,
        floor=0.0,
        tolerance=0.01,
        kinds=("load",),
        shown_in=("summary", "junit"),
        comparatives=("lower", "higher"),
    ),
    "peak_memory_bytes": Metric(
        title="peak memory",
        unit="bytes",
        of_processes=lambda processes: known_median(each.memory.peak_bytes for each in processes if each.memory),
        floor=16 * 2**20,
        tolerance=0.05,
        counted_as=lambda process: process.memory and process.memory.source,
        kinds=get_args(Kind),
        comparatives=("lower", "higher"),
    ),
    "kept_bytes": Metric(
        title="kept by each call",
        unit="bytes",
        of_processes=lambda processes: known_median(each.kept_bytes for each in processes),
        floor=2**20,
        tolerance=0.0,
        kinds=("stream", "call", "load"),
        counted_as=lambda process: process.memory and process.memory.source,
        shown_in=("junit",),
        comparatives=("less", "more"),
    ),
    "load_peak_bytes": Metric(
        title="memory while loading",
        unit="bytes",
        of_processes=lambda processes: known_median(each.load_peak.peak_bytes for each in processes if each.load_peak),
        floor=64 * 2**20,
        tolerance=0.25,
        kinds=get_args(Kind),
        noise=lambda _: 0.0,
        counted_as=lambda process: process.load_peak and process.load_peak.source,
        shown_in=("junit",),
        comparatives=("lower", "higher"),
    ),
    "idle_cores": Metric(
        title="idle CPU",
        unit="cores",
        of_processes=lambda processes: known_median(each.idle_cores for each in processes),
        floor=0.5,
        tolerance=0.0,
        kinds=("stream", "load"),
        noise=lambda _: 0.0,
        shown_in=("junit",),
        comparatives=("lower", "higher"),
    ),
    "cpu_per_token_s": Metric(
        title="CPU time a token",
        unit="seconds",
        of_trial=lambda process, trial: trial.cpu_us and trial.cpu_us / 1e6 / len(trial.waits_us) / process.batch_size,
        floor=5e-5,
        shown_in=(),
        comparatives=("lower", "higher"),
    ),
    "joules_per_token": Metric(
        title="energy a token",
        unit="joules",
        of_processes=lambda processes: known_median(map(joules_per_token, processes)),
        floor=0.0,
        kinds=("stream", "load"),
        shown_in=("junit",),
        comparatives=("lower", "higher"),
    ),
    "new_input_s": Metric(
        title="first call on a prompt",
        unit="seconds",
        of_processes=new_inputs.extra_s,
        floor=0.02,
        tolerance=0.50,
        kinds=("stream", "call"),
        noise=new_inputs.noise_s,
        shown_in=("junit",),
    ),
    "unseen_tokens_per_second": Metric(
        title="decode at new lengths",
        unit="rate",
        of_processes=lambda processes: known_median(
            known_median(decode_speed(process, trial) for trial in process.unseen) for process in processes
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
        of_trial=lambda process, trial: per_second(process.batch_size * len(trial.waits_us), sum(trial.waits_us)),
        floor=5e-5,
        phases=PHASES,
        shown_in=(),
    ),
    "prefill_tokens_per_second": Metric(
        title="prefill",
        unit="rate",
        of_trial=lambda process, trial: per_second(trial.prompt_tokens or process.prompt_tokens, trial.waits_us[0]),
        floor=0.0,
        phases=("prefill",),
        shown_in=(),
        counts="tokens",
    ),
    "answer_drift": Metric(title="answer drift", unit="drift", floor=0.0, kinds=get_args(Kind), shown_in=("junit",)),
    "load_s": Metric(
        title="load",
        unit="seconds",
        of_processes=lambda processes: known_median(each.load_s for each in processes),
        floor=0.05,
        kinds=get_args(Kind),
        ungated_in=("sweep",),
        assumed_jitter=0.1,
        shown_in=(),
    ),
    "import_s": Metric(
        title="import",
        unit="seconds",
        of_processes=lambda processes: known_median(each.import_s for each in processes),
        floor=0.05,
        kinds=get_args(Kind),
        ungated_in=("sweep",),
        assumed_jitter=0.1,
        counted_as=lambda process: process.tests_before,
        shown_in=(),
    ),
    "first_call_s": Metric(
        title="first call",
        unit="seconds",
        of_processes=lambda processes: known_median(each.first_call_s for each in processes),
        floor=1e-3,
        kinds=get_args(Kind),
        ungated_in=("sweep",),
        assumed_jitter=0.1,
        shown_in=(),
    ),
}


def metrics_in(place: Place) -> dict[str, Metric]:
    return {name: metric for name, metric in METRICS.items() if place in metric.shown_in}


def title_in(kind: Kind | None, name: str) -> str:
    """The latency of what returns a finished value is that of a call."""
    return "call" if (kind, name) == ("call", "latency_s") else METRICS[name].title


def value(name: str, measurement: Measurement) -> float | None:
    return METRICS[name].value(measurement.processes) if measurement.kind in METRICS[name].kinds else None


def summarize(measurement: Measurement) -> dict[str, float | None]:
    return {name: value(name, measurement) for name in METRICS}


def gates(measurement: Measurement, tolerances: Tolerances) -> dict[str, float]:
    """The tolerances that apply to this measurement. If the output has no fixed length, latency is gated too."""
    ends_freely = measurement.kind in ("call", "load") or measurement.is_natural
    found = {name: each for name, each in tolerances.items() if name in METRICS}
    implied = {"latency_s": found["call_s"]} if ends_freely and "call_s" in found else {}
    found = {name: each for name, each in {**implied, **found}.items() if measurement.kind in METRICS[name].kinds}
    for whole in found.keys() & {*_WHOLES, *implied}:
        source = whole if whole in tolerances else "call_s"
        parts = [max(found[whole], tolerances.get(f"{source}.{part}", 0)) for part in _PARTS]
        if max(parts) > found[whole]:
            found[whole] = _with_its_parts(measurement, whole, found[whole], *parts)
    return found


def _with_its_parts(measurement: Measurement, whole: str, own: float, first: float, decode: float) -> float:
    """The share by which a whole has grown, if each part of it has grown by just its own tolerance.

    Of several prompts, the one that needs the most counts.
    """
    by_prompt: dict[int | None, list[float]] = {}
    for process in measurement.processes:
        for trial in process.trials:
            all_s, first_s, last_s = (_of_trial(name, process, trial) for name in (whole, "ttft_s", "latency_s"))
            if all_s and first_s and measurement.kind != "call":
                decode_s = min(all_s, last_s) - first_s
                before_s = first_s / (1 + first) + decode_s / (1 + decode) + (all_s - first_s - decode_s) / (1 + own)
                by_prompt.setdefault(trial.prompt, []).append(all_s / before_s - 1)
    return max([own, *(round(median(each), 4) for each in by_prompt.values())])


def _of_trial(name: str, process: Process, trial: Trial) -> float:
    formula = METRICS[name].of_trial
    return (formula and formula(process, trial)) or 0.0


def resolve_tolerances(*layers: object) -> dict[str, float]:
    """The defaults, overridden metric by metric by the user's settings. The first layer wins; `None` is unset."""
    defaults = {name: metric.tolerance for name, metric in METRICS.items() if metric.tolerance is not None}
    return override_tolerances(defaults, *layers)


def override_tolerances(tolerances: Tolerances, *layers: object) -> dict[str, float]:
    resolved = dict(tolerances)
    for layer in reversed(layers):
        if isinstance(layer, Mapping):
            for name, value in layer.items():
                _require_gateable(name)
                resolved[name] = parse_share(value, _A_TOLERANCE)
            # A wider `ttft_s` must widen `call_s` too, or that would fail instead. Unless the user named `call_s`.
            for whole, part in product(_WHOLES, _PARTS):
                if whole in layer:
                    resolved.pop(f"{whole}.{part}", None)
                elif whole in resolved and part in layer:
                    resolved[f"{whole}.{part}"] = resolved[part]
        elif layer is not None:
            bare = parse_share(layer, _A_TOLERANCE)
            resolved = {name: each for name, each in resolved.items() if name in METRICS}
            for name, metric in METRICS.items():
                is_wider = metric.is_timing and metric.tolerance is not None and bare > metric.tolerance
                resolved |= {name: bare} if name in resolved and (metric.takes_bare_tolerance or is_wider) else {}
    return resolved


def _require_gateable(name: str) -> None:
    if name not in METRICS:
        raise unknown_name("metric in tolerance:", str(name), METRICS)
    if METRICS[name].unit == "drift":
        raise InputError(f"{name} takes no tolerance. Give its limit as same_answers=0.05.")


def parse_share(value: object, what: str) -> float:
    match = re.fullmatch(r"\s*(\d{1,6}(?:\.\d*)?|\.\d+)\s*%\s*", value) if isinstance(value, str) else None
    if not match:
        raise InputError(f'{what} is a string with a percent sign, such as "5%"; {value!r:.60} is not.')
    return float(match[1]) / 100
