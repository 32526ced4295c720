"""A measurement over time: its runs, and the versions that its baseline has had in git."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_llmperf.machine import packages
from pytest_llmperf.records.measurement import Packages
from pytest_llmperf.records.metrics import metrics_in, value
from pytest_llmperf.records.units import relative
from pytest_llmperf.records.verdicts import MetricVerdict, Outcome, PackageChange
from pytest_llmperf.report import wording
from pytest_llmperf.report.page.plot import Plot
from pytest_llmperf.store import history, shards
from pytest_llmperf.store.baseline_folder import Store
from pytest_llmperf.store.run_file import Run

# More names than this would overlap on a narrow plot.
_NAMED_POINTS = 4


@dataclass(frozen=True)
class _TrendPoint:
    time: str | None
    source: str
    """Its commit, where that is known."""
    figures: Mapping[str, MetricVerdict]
    kind: str
    """A verdict, or "baseline"."""
    packages: Packages | None
    accepted: str | None = None

    @property
    def name(self) -> str:
        return f"{self.source}, {self.time[:10]}" if self.time else self.source


@dataclass(frozen=True)
class Milestone:
    point: int
    name: str
    changed: Sequence[PackageChange]
    accepted: str | None


@dataclass(frozen=True)
class Trend:
    title: str
    plots: Sequence[Plot]
    events: Sequence[Milestone]

    @property
    def kinds(self) -> list[str]:
        return sorted({dot.kind for plot in self.plots for dot in plot.dots})


def of_all(runs: Sequence[Run], baselines: Path | None) -> dict[shards.Slot, list[Trend]]:
    outcomes = {shards.slot(outcome.measurement): outcome for outcome in shards.latest(runs).tests}
    recorded: dict[shards.Slot, list[_TrendPoint]] = {slot: [] for slot in outcomes}
    measured: dict[shards.Slot, list[_TrendPoint]] = {slot: [] for slot in outcomes}
    for run in runs:
        for outcome in (each for each in run.tests if each.verdict != "unaffected"):
            points = measured[shards.slot(outcome.measurement)]
            commit = (outcome.measurement.commit or "")[:8] or f"run {len(points) + 1}"
            installed = run.environments.get(str(outcome.measurement.environment))
            points.append(_TrendPoint(run.finished, commit, outcome.metrics, outcome.verdict, installed))
    for slot, version in _versions(outcomes, baselines) if baselines else ():
        figures = {name: MetricVerdict(value=value(name, version.baseline)) for name in metrics_in("summary")}
        about = "baseline", version.packages, version.baseline.accepted
        recorded[slot].append(_TrendPoint(version.committed, version.commit, figures, *about))
    return {slot: list(_trends(outcome, recorded[slot], measured[slot])) for slot, outcome in outcomes.items()}


def _trends(outcome: Outcome, recorded: list[_TrendPoint], measured: list[_TrendPoint]) -> Iterator[Trend]:
    """A run's raw times show how busy its machine was, so they stand only where no change was judged."""
    judged = _trend("Each run against its baseline", outcome, measured, as_change=True)
    raw = recorded if judged.plots else [*recorded, *measured]
    if judged.plots:
        yield judged
    if recorded[1:] or (measured[1:] and not judged.plots):
        yield _trend("Each baseline" if judged.plots else "Trend", outcome, raw, as_change=False)


def _versions(outcomes: dict[shards.Slot, Outcome], folder: Path) -> Iterator[tuple[shards.Slot, history.Version]]:
    machines = {slot: outcome.measurement.machine for slot, outcome in outcomes.items()}
    paths = {Store(folder).path(slot[0], machine) for slot, machine in machines.items() if machine}
    for version in history.versions(folder, paths):
        if (slot := shards.slot(version.baseline)) in outcomes:
            yield slot, version


def _trend(title: str, outcome: Outcome, points: list[_TrendPoint], *, as_change: bool) -> Trend:
    if all(point.time for point in points):
        points.sort(key=lambda point: str(point.time))
    events = list(_events(points))
    plots = (_plot(outcome, metric, points, events, as_change) for metric in metrics_in("summary"))
    return Trend(title, list(filter(None, plots)), events)


def _events(points: Sequence[_TrendPoint]) -> Iterator[Milestone]:
    installed = None
    for index, point in enumerate(points):
        changed = packages.changes(installed, point.packages) if installed and point.packages else ()
        if changed or point.accepted:
            yield Milestone(index, point.name, changed, point.accepted)
        installed = point.packages or installed


def _plot(
    outcome: Outcome, metric: str, points: Sequence[_TrendPoint], events: Sequence[Milestone], as_change: bool
) -> Plot | None:
    unit, factor = ("% worse", 100.0) if as_change else wording.axis(outcome, metric)
    figures = {index: point.figures[metric] for index, point in enumerate(points) if metric in point.figures}
    known = {index: y for index, each in figures.items() if (y := each.change if as_change else each.value) is not None}
    if len(known) < 2:
        return None
    line, last = [(index, each * factor) for index, each in known.items()], len(points) - 1
    # Without the tolerance, the scale would make noise look like a change.
    allowed = [(index, factor * (figures[index].tolerance or 0)) for index in known if as_change]
    plot = Plot.around(f"{wording.title(metric, [outcome])}, in {unit}", [*line, *allowed, (0, 0), (last, 0)])
    named = sorted({round(last * step / (_NAMED_POINTS - 1)) for step in range(_NAMED_POINTS)})
    plot.x_ticks = [(plot.x(index), points[index].source) for index in named]
    if allowed:
        plot.line("tolerance", allowed)
    # An inconclusive change may be the machine's.
    if settled := [each for each in line if not as_change or figures[each[0]].verdict != "inconclusive"]:
        plot.line("before", settled)
    for index, height in line:
        amount = relative(1 + known[index], metric) if as_change else wording.amount(outcome, metric, known[index])
        kind = figures[index].verdict or points[index].kind
        plot.dots.append(plot.mark(kind, (index, height), f"{points[index].name}: {amount}"))
    plot.rules = [plot.mark("event", (event.point, 0), str(number)) for number, event in enumerate(events, 1)]
    return plot
