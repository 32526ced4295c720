"""The speed limit and the findings, in words."""

from collections.abc import Iterator

from pytest_llmperf.explain.findings import HOST_BOUND
from pytest_llmperf.records.measurement import Finding
from pytest_llmperf.records.units import figure, percent, size
from pytest_llmperf.records.verdicts import Outcome, SpeedLimit

_BOUNDS = {"host": "the host's Python", "memory": "memory bandwidth", "compute": "the kernels' compute"}


def speed_limit(outcome: Outcome) -> Iterator[tuple[str, str]]:
    """Rows of title and text."""
    if outcome.speed_limit:
        yield "limit", _limit(outcome.speed_limit)


def findings(outcome: Outcome, *, faults_only: bool = False) -> Iterator[tuple[str, str]]:
    for finding in faults(outcome) if faults_only else outcome.findings:
        yield "finding", finding.evidence
        yield "  fix", finding.fix


def faults(outcome: Outcome) -> list[Finding]:
    """Nearly every small model on an eager engine waits for its host, so that finding is no fault."""
    return [finding for finding in outcome.findings if finding.code != HOST_BOUND]


def _limit(limit: SpeedLimit) -> str:
    parts = [
        f"{percent(limit.reached)} of the {figure('tokens_per_second', limit.tokens_per_second)} that "
        f"reading {size(limit.read_bytes)} a step at {limit.bandwidth_bytes_per_s / 1e9:,.0f} GB/s allows"
    ]
    parts += [] if limit.gpu_busy is None else [f"GPU busy {limit.gpu_busy:.0%}"]
    parts += [f"bound by {_BOUNDS[limit.bound]}"] if limit.bound else []
    return "; ".join(parts)
