"""What `measure()` returns: the figures, and the limits that a test can put on them."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from numbers import Real
from statistics import fmean

from pytest_llmperf.explain import stages
from pytest_llmperf.plugin.results.trial import TrialResult, at_percentile, figures_of, parse_percentile, trials_needed
from pytest_llmperf.records import parts
from pytest_llmperf.records.errors import InputError, LimitError
from pytest_llmperf.records.formulas import longest_gap
from pytest_llmperf.records.measurement import Kind, Measurement
from pytest_llmperf.records.metrics import METRICS, summarize
from pytest_llmperf.records.samples import Exchange, Trial
from pytest_llmperf.records.units import counted, figure

__tracebackhide__ = True

_WHY_UNKNOWN = {
    "tokens_per_second": "the output came as one token or one burst, so there is no decode speed",
    "token_gap_s": "there was only one token",
    "peak_memory_bytes": "it cannot be counted for this target on this device",
    "joules_per_token": "it needs an NVIDIA GPU that no other program uses, and half a second of trials",
    "new_input_s": "it needs two or more prompts=, and no warmup=",
    "idle_cores": "it needs a server that serve() starts",
}
_WHY_NONE: dict[Kind | None, str] = {
    "sweep": "a sweep times only the decoding",
    "call": "a call has no tokens. Use assert_latency()",
    "load": "it is not timed under load",
}

MoreTrials = Callable[[int, float], Sequence[Trial]]
"""Takes more trials, given how many are wanted and the seconds that each will take."""


def why_unknown(metric: str, kind: Kind | None) -> str:
    return _WHY_UNKNOWN.get(metric, "it was not measured") if kind in METRICS[metric].kinds else _WHY_NONE[kind]


class Result:
    """Medians over the trials so far. A figure that could not be measured is `None`.

    >>> result = llmperf.measure(model, prompt_tokens=4096)  # doctest: +SKIP
    >>> result.assert_ttft(max_s=0.5)  # doctest: +SKIP
    """

    ttft_s: float | None
    tokens_per_second: float | None
    token_gap_s: float | None
    peak_memory_bytes: int | None
    unseen_tokens_per_second: float | None
    end_to_end_tokens_per_second: float | None
    prefill_tokens_per_second: float | None
    answer_s: float | None
    latency_s: float | None
    call_s: float | None
    items_per_second: float | None
    real_time_factor: float | None
    slow_calls_s: float | None
    kept_bytes: int | None
    load_peak_bytes: int | None
    idle_cores: float | None
    cpu_per_token_s: float | None
    joules_per_token: float | None
    new_input_s: float | None
    answer_drift: float | None
    """How far the answers are from those of the baseline, or of the old code if that ran."""
    load_s: float | None
    import_s: float | None
    first_call_s: float
    token_times_s: tuple[float, ...]
    """When each token came, in this process's trial of median length."""
    stages_s: dict[str, float]
    """The time in each part that the pipeline marked with `llmperf.stage()`."""
    exchanges: tuple[Exchange, ...]
    """For each message of `conversation=`. Those of several conversations follow each other."""

    _sample = "trial"

    def __init__(
        self,
        measurement: Measurement,
        machine_state: str | None = None,
        *,
        check_limits: bool = True,
        more_trials: MoreTrials | None = None,
    ) -> None:
        self._measurement = measurement
        self._machine_state = machine_state
        self._check_limits = check_limits
        self._more_trials = more_trials
        vars(self).update(summarize(measurement))
        trials = sorted(measurement.processes[-1].trials, key=lambda trial: sum(trial.waits_us))
        self.token_times_s = () if measurement.kind in ("call", "load") else trials[len(trials) // 2].token_times_s
        self.exchanges = parts.exchanges(measurement)
        self.stages_s = stages.seconds(measurement.processes)

    def __repr__(self) -> str:
        if self._measurement.kind == "call":
            return f"<Result latency_s={self.latency_s!r}>"
        return f"<Result ttft_s={self.ttft_s!r} tokens_per_second={self.tokens_per_second!r}>"

    @cached_property
    def trials(self) -> tuple[TrialResult, ...]:
        """The trials of all processes so far, including any that were added for a percentile."""
        measurement = self._measurement
        return tuple(figures_of(measurement, each, trial) for each in measurement.processes for trial in each.trials)

    def assert_tokens_per_second(self, min: float, *, percentile: float | None = None) -> None:
        """Decode speed, without the first token. With `percentile=95`, so many trials in a hundred must reach it."""
        self._check("tokens_per_second", parse_limit("min", min), percentile, at_least=True)

    def assert_ttft(self, max_s: float, *, percentile: float | None = None) -> None:
        """Time to the first token."""
        self._check("ttft_s", parse_limit("max_s", max_s), percentile)

    def assert_token_gap(self, max_s: float, *, percentile: float | None = None) -> None:
        """The longest wait between two tokens."""
        _, position = longest_gap(self._measurement.processes)
        where = f" before token {position}" if position and not percentile else ""
        self._check("token_gap_s", parse_limit("max_s", max_s), percentile, where=where)

    def assert_latency(self, max_s: float, *, percentile: float | None = None) -> None:
        """Time to the last token, or of one call."""
        self._check("latency_s", parse_limit("max_s", max_s), percentile)

    def assert_peak_memory(self, max_gib: float) -> None:
        """The weights plus the most that a generation adds."""
        self._check("peak_memory_bytes", parse_limit("max_gib", max_gib) * 2**30)

    def assert_energy(self, max_joules_per_token: float) -> None:
        """Energy for each token, by the GPU's own counter."""
        self._check("joules_per_token", parse_limit("max_joules_per_token", max_joules_per_token))

    def assert_on_gpu(self) -> None:
        """All of the weights lie on a GPU."""
        setup = self._measurement.setup
        if setup is None or setup.gpu_share is None:
            raise LimitError("The device of the weights is unknown for this target. Measure a loaded or wrapped model.")
        if setup.gpu_share < 1:
            total = sum(setup.weight_bytes.values())
            places = ", ".join(f"{size / total:.1%} on {place}" for place, size in setup.weight_bytes.items())
            raise LimitError(
                f"The weights are not all on the GPU: {places}. Check device=, the engine's offloading options, "
                "and that the engine was built for this GPU."
            )

    def _check(
        self, metric: str, limit: float, percentile: float | None = None, *, at_least: bool = False, where: str = ""
    ) -> None:
        percentile = None if percentile is None else parse_percentile(percentile)
        if not self._check_limits:
            return
        value, processes = getattr(self, metric), self._measurement.processes
        if value is None:
            raise LimitError(f"{metric} is unknown: {why_unknown(metric, self._measurement.kind)}.")
        if percentile:
            figures = sorted(self._enough(metric, percentile), reverse=at_least)
            value, where = (
                at_percentile(figures, percentile),
                f" at percentile {percentile:g} of {counted(len(figures), self._sample)}",
            )
        if value >= limit if at_least else value <= limit:
            return
        unit = processes[-1].unit
        side = "under the minimum" if at_least else "over the limit"
        lines = [f"{metric} is {figure(metric, value, unit)}{where}, {side} of {figure(metric, limit, unit)}"]
        if metric != "peak_memory_bytes" and self._machine_state:
            lines.append(f"  machine   {self._machine_state}")
        raise LimitError("\n".join(lines))

    def _enough(self, metric: str, percentile: float) -> list[float]:
        """The metric's value in as many trials as the percentile needs."""
        measurement, needed = self._measurement, trials_needed(percentile)
        if self._more_trials and len(self.trials) < needed:
            more = self._more_trials(needed - len(self.trials), fmean(trial.seconds for trial in measurement.trials))
            self.trials += tuple(figures_of(measurement, measurement.processes[-1], trial) for trial in more)
        figures = [figure for trial in self.trials if (figure := getattr(trial, metric)) is not None]
        if len(figures) < needed:
            raise LimitError(
                f"Percentile {percentile:g} of {metric} needs {counted(needed, self._sample)}, "
                f"and there are only {len(figures):,}. "
                f"Give {self._sample}s={math.ceil(needed / max(len(measurement.prompts), 1))}, or a lower percentile."
            )
        return figures


def parse_limit(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= 0:
        raise InputError(f"{name} must be a number of 0 or more, not {value!r:.60}.")
    return float(value)
