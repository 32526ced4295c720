"""The words that the page and the Markdown share. They are for a reader who has never seen the metrics' names."""

from collections import Counter
from collections.abc import Iterable, Sequence

from pytest_llmperf.records.measurement import Machine
from pytest_llmperf.records.metrics import METRICS, metrics_in
from pytest_llmperf.records.units import counted, figure, percent
from pytest_llmperf.records.verdicts import Outcome, Verdict
from pytest_llmperf.report import changes
from pytest_llmperf.verdict.messages import shown_ratio

_BY_URGENCY: dict[Verdict, str] = {
    "regressed": "regressed",
    "invalid": "gave no valid figure",
    "stale": "outgrew the baseline",
    "inconclusive": "could not be judged",
    "new": "had no baseline",
    "improved": "improved",
    "pass": "passed",
}


def title(metric: str, outcomes: Iterable[Outcome] = ()) -> str:
    text = heading(metric, outcomes)
    return text[:1].upper() + text[1:]


def heading(metric: str, outcomes: Iterable[Outcome]) -> str:
    """For a column. The latency of what returns a finished value is that of a call."""
    kinds = {each.measurement.kind for each in outcomes if metric in each.metrics}
    if metric == "latency_s" and "call" in kinds:
        return "call" if len(kinds) == 1 else "latency or call"
    return METRICS[metric].title


def columns(outcomes: Iterable[Outcome]) -> list[str]:
    """The metrics of a summary table: those that one of its rows knows."""
    rows = [{name for name, each in outcome.metrics.items() if each.value is not None} for outcome in outcomes]
    summary = metrics_in("summary").items()
    return [name for name, metric in summary if any(name in row and metric.gives_way_to not in row for row in rows)]


def urgent_first(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """Of two regressions, the larger comes first."""

    def urgency(outcome: Outcome) -> tuple[int, float]:
        sizes = (each.change or 0 for each in outcome.metrics.values() if each.verdict == "regressed")
        return list(_BY_URGENCY).index(outcome.verdict), -max(sizes, default=0)

    return sorted(outcomes, key=urgency)


def count_verdicts(outcomes: Iterable[Outcome]) -> dict[Verdict, int]:
    counts = Counter(outcome.verdict for outcome in outcomes)
    return {verdict: counts[verdict] for verdict in _BY_URGENCY if counts[verdict]}


def conclusion(outcomes: Sequence[Outcome]) -> str:
    """Such as "2 of 14 measurements regressed"."""
    if not outcomes:
        return "Nothing was measured"
    verdict, count = next(iter(count_verdicts(outcomes).items()))
    share = "" if count == len(outcomes) else f"{count:,} of "
    return f"{share}{counted(len(outcomes), 'measurement')} {_BY_URGENCY[verdict]}"


def amount(outcome: Outcome, metric: str, value: float | None) -> str:
    """A figure in the unit that this measurement counts in."""
    return figure(metric, value, outcome.measurement.unit)


def change(outcome: Outcome, metric: str) -> str:
    """Such as "84% slower". Empty where a side lacks the figure."""
    figures = changes.on_show(outcome, metric)
    return relative(metric, shown_ratio(metric, figures)) if figures and figures.value and figures.baseline else ""


def relative(metric: str, cost_ratio: float) -> str:
    """Slower is by so much more time, and faster by so much more speed: half the time is twice as fast."""
    better, worse = METRICS[metric].comparatives
    times = 1 / cost_ratio if better == "faster" and 0 < cost_ratio < 1 else cost_ratio
    size = f"{times:,.1f}\N{MULTIPLICATION SIGN}" if times >= 1.995 else percent(abs(times - 1), signed=False)
    return "same" if size == "0%" else f"{size} {worse if cost_ratio > 1 else better}"


def machine_name(machine: Machine | None) -> str:
    if machine is None:
        return ""
    gpus = f"{machine.gpu_count} x {machine.gpu}" if machine.gpu_count > 1 else machine.gpu
    return machine.name or ", ".join(filter(None, [gpus, machine.cpu, counted(machine.cores, "core")]))


def machines(outcomes: Iterable[Outcome]) -> list[str]:
    return list(dict.fromkeys(filter(None, (machine_name(outcome.measurement.machine) for outcome in outcomes))))
