"""The speed limit and the findings, in words."""

from collections.abc import Iterator

from pytest_llmperf.records.units import figure, percent, size
from pytest_llmperf.records.verdicts import Outcome, SpeedLimit

_BOUNDS = {"host": "the host's Python", "memory": "memory bandwidth", "compute": "the kernels' compute"}


def diagnosis(outcome: Outcome) -> Iterator[tuple[str, str]]:
    """Rows of title and text."""
    if outcome.speed_limit:
        yield "limit", _limit(outcome.speed_limit)
    for finding in outcome.findings:
        yield "finding", finding.evidence
        yield "  fix", finding.fix


def _limit(limit: SpeedLimit) -> str:
    parts = [
        f"{percent(limit.reached, signed=False)} of the {figure('tokens_per_second', limit.tokens_per_second)} that "
        f"reading {size(limit.read_bytes)} a step at {limit.bandwidth_bytes_per_s / 1e9:,.0f} GB/s allows"
    ]
    parts += [] if limit.gpu_busy is None else [f"GPU busy {limit.gpu_busy:.0%}"]
    parts += [f"bound by {_BOUNDS[limit.bound]}"] if limit.bound else []
    return "; ".join(parts)
