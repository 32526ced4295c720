"""A measurement over time: its runs, and the versions that its baseline has had in git."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_llmperf.machine import packages
from pytest_llmperf.records.measurement import Packages
from pytest_llmperf.records.metrics import metrics_in, value
from pytest_llmperf.records.verdicts import Outcome, PackageChange
from pytest_llmperf.report import wording
from pytest_llmperf.report.page.plot import Plot
from pytest_llmperf.store import history, shards
from pytest_llmperf.store.baseline_folder import Store
from pytest_llmperf.store.run_file import Run


@dataclass(frozen=True)
class _TrendPoint:
    time: str | None
    source: str
    figures: dict[str, tuple[float | None, str]]
    """By metric, the figure and its kind: a verdict, or "baseline"."""
    packages: Packages | None
    accepted: str | None = None

    @property
    def name(self) -> str:
        return f"{self.time[:10]}, {self.source}" if self.time else self.source


@dataclass(frozen=True)
class Milestone:
    point: int
    name: str
    changed: Sequence[PackageChange]
    accepted: str | None


@dataclass(frozen=True)
class Trend:
    plots: Sequence[Plot]
    events: Sequence[Milestone]

    @property
    def kinds(self) -> list[str]:
        return sorted({dot.kind for plot in self.plots for dot in plot.dots})


def of_all(runs: Sequence[Run], baselines: Path | None) -> dict[shards.Slot, Trend]:
    """A measurement that has only one run and one baseline has no trend."""
    outcomes = {shards.slot(outcome.measurement): outcome for outcome in shards.latest(runs).tests}
    recorded: dict[shards.Slot, list[_TrendPoint]] = {slot: [] for slot in outcomes}
    measured: dict[shards.Slot, list[_TrendPoint]] = {slot: [] for slot in outcomes}
    figures: dict[str, tuple[float | None, str]]
    for run in runs:
        for outcome in run.tests:
            points = measured[shards.slot(outcome.measurement)]
            figures = {name: (each.value, each.verdict or outcome.verdict) for name, each in outcome.metrics.items()}
            installed = run.environments.get(str(outcome.measurement.environment))
            points.append(_TrendPoint(run.finished, f"run {len(points) + 1}", figures, installed))
    for slot, version in _versions(outcomes, baselines) if baselines else ():
        figures = {metric: (value(metric, version.baseline), "baseline") for metric in metrics_in("summary")}
        source, accepted = f"baseline in {version.commit}", version.baseline.accepted
        recorded[slot].append(_TrendPoint(version.committed, source, figures, version.packages, accepted))
    return {
        slot: _trend(outcome, [*recorded[slot], *measured[slot]])
        for slot, outcome in outcomes.items()
        if len(recorded[slot]) > 1 or len(measured[slot]) > 1
    }


def _versions(outcomes: dict[shards.Slot, Outcome], folder: Path) -> Iterator[tuple[shards.Slot, history.Version]]:
    machines = {slot: outcome.measurement.machine for slot, outcome in outcomes.items()}
    paths = {Store(folder).path(slot[0], machine) for slot, machine in machines.items() if machine}
    for version in history.versions(folder, paths):
        if (slot := shards.slot(version.baseline)) in outcomes:
            yield slot, version


def _trend(outcome: Outcome, points: list[_TrendPoint]) -> Trend:
    if all(point.time for point in points):
        points.sort(key=lambda point: str(point.time))
    events = list(_events(points))
    return Trend([plot for metric in metrics_in("summary") if (plot := _plot(outcome, metric, points, events))], events)


def _events(points: Sequence[_TrendPoint]) -> Iterator[Milestone]:
    installed = None
    for index, point in enumerate(points):
        changed = packages.changes(installed, point.packages) if installed and point.packages else ()
        if changed or point.accepted:
            yield Milestone(index, point.name, changed, point.accepted)
        installed = point.packages or installed


def _plot(outcome: Outcome, metric: str, points: Sequence[_TrendPoint], events: Sequence[Milestone]) -> Plot | None:
    unit, factor = wording.axis(outcome, metric)
    figures = [point.figures.get(metric, (None, "")) for point in points]
    known = {index: each for index, (each, _) in enumerate(figures) if each is not None}
    if len(known) < 2:
        return None
    line, last = [(index, each * factor) for index, each in known.items()], len(points) - 1
    plot = Plot.around(f"{wording.title(metric, [outcome])}, in {unit}", [*line, (0, 0), (last, 0)])
    plot.x_ticks = [(plot.x(index), points[index].name.partition(",")[0]) for index in (0, last)]
    plot.line("before", line)
    for index, height in line:
        text = f"{points[index].name}: {wording.amount(outcome, metric, known[index])}"
        plot.dots.append(plot.mark(figures[index][1], (index, height), text))
    plot.rules = [plot.mark("event", (event.point, 0), str(number)) for number, event in enumerate(events, 1)]
    return plot
