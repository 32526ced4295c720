"""The words that the reports share. They are for a reader who has never seen the metrics' names."""

from collections import Counter
from collections.abc import Iterable, Sequence

from pytest_llmperf.records.answers import CHANGED
from pytest_llmperf.records.measurement import Machine
from pytest_llmperf.records.metrics import METRICS, metrics_in, title_in
from pytest_llmperf.records.units import counted, figure
from pytest_llmperf.records.verdicts import Outcome, PackageChange, Verdict
from pytest_llmperf.report import changes

LEGEND = 'Figures are medians. "50% slower" means 50% more time, and "50% faster" means 50% more speed.'
_AXES = {
    "ratio": ("seconds for each second of speech", 1),
    "drift": ("drift", 1),
    "share": ("percent", 100),
    "seconds": ("ms", 1e3),
    "rate": ("{}/s", 1),
    "bytes": ("GiB", 2**-30),
    "cores": ("cores", 1),
    "joules": ("joules", 1),
}
_BY_URGENCY: dict[Verdict, str] = {
    "regressed": "regressed",
    "invalid": "gave no valid figure",
    "stale": "had an outdated baseline",
    "inconclusive": "could not be judged",
    "new": "had no baseline",
    "improved": "improved",
    "pass": "passed",
    "unaffected": "could not be affected by any change",
}


def title(metric: str, outcomes: Iterable[Outcome] = ()) -> str:
    text = heading(metric, outcomes)
    return text[:1].upper() + text[1:]


def heading(metric: str, outcomes: Iterable[Outcome]) -> str:
    """For a column."""
    titles = {title_in(each.measurement.kind, metric) for each in outcomes if metric in each.metrics}
    return " or ".join(sorted(titles, reverse=True)) or METRICS[metric].title


def columns(outcomes: Sequence[Outcome]) -> list[str]:
    """The metrics of a summary table: the usual ones that a row knows, and any other behind a row's verdict."""
    rows = [{name for name, each in outcome.metrics.items() if each.value is not None} for outcome in outcomes]
    summary = metrics_in("summary").items()
    shown = {name for name, metric in summary if any(name in row and metric.gives_way_to not in row for row in rows)}
    shown.update(*map(changes.in_question, outcomes))
    shown.update(name for outcome in outcomes for name, each in outcome.metrics.items() if each.reason == CHANGED)
    return [name for name in METRICS if name in shown]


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


def axis(outcome: Outcome, metric: str) -> tuple[str, float]:
    """The unit of a plot, and how many of it make one of the metric's."""
    unit, factor = _AXES[METRICS[metric].unit]
    return unit.format(METRICS[metric].counts or outcome.measurement.unit), factor


def move(change: PackageChange) -> str:
    return f"{change.package} {change.old or 'absent'} -> {change.new or 'absent'}"


def old_side(outcome: Outcome) -> str:
    return "old side" if outcome.paired else "baseline"


def machine_name(machine: Machine | None) -> str:
    if machine is None:
        return ""
    gpus = f"{machine.gpu_count} x {machine.gpu}" if machine.gpu_count > 1 else machine.gpu
    return machine.name or ", ".join(filter(None, [gpus, machine.cpu, counted(machine.cores, "core")]))


def machines(outcomes: Iterable[Outcome]) -> list[str]:
    return list(dict.fromkeys(filter(None, (machine_name(outcome.measurement.machine) for outcome in outcomes))))
