"""From the verdicts of the metrics to that of the measurement, for the stored rule and the paired one."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec.structs import replace

from pytest_llmperf.judge.machine_state import describe_machine
from pytest_llmperf.judge.messages import explain
from pytest_llmperf.records.formulas import longest_gap
from pytest_llmperf.records.measurement import Kind
from pytest_llmperf.records.metrics import METRICS, Tolerances
from pytest_llmperf.records.samples import Process
from pytest_llmperf.records.verdicts import BEST_TO_WORST, Judgement, MetricVerdict, Verdict, worst


def figures(kind: Kind | None, baseline: Sequence[Process], run: Sequence[Process]) -> dict[str, MetricVerdict]:
    """Each metric that this kind of measurement has, not yet judged. The baseline may be empty."""
    return {
        name: MetricVerdict(
            value=metric.value(run),
            baseline=metric.value(baseline),
            position=longest_gap(run)[1] if name == "token_gap_s" else None,
        )
        for name, metric in METRICS.items()
        if kind in metric.kinds
    }


def gated(
    kind: Kind | None, metrics: Mapping[str, MetricVerdict], tolerances: Tolerances
) -> Iterator[tuple[str, MetricVerdict]]:
    """Those to be judged, each with its tolerance."""
    for name, shown in metrics.items():
        if name in tolerances and kind not in METRICS[name].ungated_in and None not in (shown.value, shown.baseline):
            yield name, replace(shown, tolerance=tolerances[name])


def conclude(
    kind: Kind | None,
    metrics: dict[str, MetricVerdict],
    baseline: Sequence[Process],
    run: Sequence[Process],
    carried: Mapping[str, float],
    *,
    paired: bool = False,
) -> Judgement:
    """The worst metric decides. One that is in doubt makes a suspect."""
    verdict: Verdict = "inconclusive"
    reason, message = "nothing_to_compare", "No gated metric is known on both sides."
    if name := deciding(metrics):
        verdict = metrics[name].verdict or verdict
        reason = metrics[name].reason or verdict
        message = explain(name, kind, metrics[name], baseline, run, carried.get(name, 1.0), paired=paired)
    return Judgement(
        verdict=verdict,
        reason=reason,
        message=message,
        metrics=metrics,
        # Both sides of a pair met one machine, so there is no earlier state to set it against.
        machine_state=describe_machine(() if paired else baseline, run),
        suspect=bool(name) and verdict == "inconclusive",
    )


def deciding(metrics: Mapping[str, MetricVerdict]) -> str | None:
    verdict = worst(each.verdict for each in metrics.values() if each.verdict)
    candidates = [name for name, each in metrics.items() if each.verdict == verdict]
    if verdict == "regressed" and "error_rate" in candidates:  # Whatever else moved may follow from it.
        return "error_rate"
    candidates = leading(metrics, [name for name in candidates if metrics[name].change is not None] or candidates)
    return (min if verdict == "improved" else max)(candidates, key=lambda name: _severity(metrics[name]), default=None)


def badness(judgement: Judgement) -> int:
    """Among the parts of a measurement. It has improved only if no part is in doubt."""
    return 0 if judgement.verdict == "improved" else BEST_TO_WORST.index(judgement.verdict) + 1


def leading(metrics: Mapping[str, MetricVerdict], names: Collection[str]) -> list[str]:
    """Of those that moved, the ones that are news. A longer gap, or a longer call, follows from slower decoding."""
    sizes = {name: abs(metrics[name].change or 0) for name in names}
    return [name for name in names if not any(sizes[name] <= 2 * sizes.get(each, -1) for each in METRICS[name].follows)]


def _severity(metric: MetricVerdict) -> float:
    """The change against what it takes to be seen, so that a stall is told as a gap and a slow decode as a speed."""
    ratio, needed = 1 + (metric.change or 0.0), 1 + (metric.detectable or 0.0)
    return ratio * needed if metric.verdict == "improved" else ratio / needed
