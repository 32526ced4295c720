"""A curve over load, in words."""

from collections.abc import Sequence

from pytest_llmperf.judge import load_curve
from pytest_llmperf.records.measurement import label
from pytest_llmperf.records.verdicts import Outcome


def title(levels: Sequence[Outcome]) -> str:
    level = levels[0].measurement.level
    return label((levels[0].id, (level and level.curve) or None))


def within_slo(levels: Sequence[Outcome]) -> str | None:
    measurements = [each.measurement for each in levels]
    if not load_curve.has_slo(measurements):
        return None
    most = load_curve.most_within_slo(measurements)
    return f"The highest load that meets the SLO: {most}." if most else "Not even the lowest load meets the SLO."
