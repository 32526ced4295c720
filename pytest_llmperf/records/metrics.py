"""The metrics by name, and the tolerances that gate them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pytest_llmperf.records.errors import InputError, unknown_name

Tolerances = Mapping[str, float]
"""The gated metrics, each with the share by which its cost may grow."""


@dataclass(frozen=True)
class Metric:
    """A change must pass both tolerance and floor. For a rate, both apply to the time per token."""

    kind: Literal["time", "rate", "bytes"]
    floor: float
    tolerance: float | None = None


METRICS = {
    "ttft_s": Metric("time", floor=1e-3, tolerance=0.05),
    "tokens_per_second": Metric("rate", floor=5e-5, tolerance=0.05),
    "token_gap_s": Metric("time", floor=5e-3, tolerance=0.50),
    "peak_memory_bytes": Metric("bytes", floor=16 * 2**20, tolerance=0.05),
    "unseen_tokens_per_second": Metric("rate", floor=5e-5, tolerance=0.25),
    "end_to_end_tokens_per_second": Metric("rate", floor=5e-5),
    "prefill_tokens_per_second": Metric("rate", floor=0.0),
    "latency_s": Metric("time", floor=1e-3),
    "load_s": Metric("time", floor=0.05),
    "first_call_s": Metric("time", floor=1e-3),
}
_A_TOLERANCE = "A tolerance, alone or in a dict by metric,"
_TWO_TIMINGS = ("ttft_s", "tokens_per_second")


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
        elif layer is not None:
            resolved.update(dict.fromkeys(_TWO_TIMINGS, parse_share(layer, _A_TOLERANCE)))
    return resolved


def parse_share(value: object, what: str) -> float:
    match = re.fullmatch(r"\s*(\d{1,6}(?:\.\d*)?|\.\d+)\s*%\s*", value) if isinstance(value, str) else None
    if not match:
        raise InputError(f'{what} is a string with a percent sign, such as "5%"; {value!r:.60} is not.')
    return float(match[1]) / 100
