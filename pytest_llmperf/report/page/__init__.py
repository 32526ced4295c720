"""Runs as one HTML page. It has no script, and asks for no other file."""

from collections.abc import Sequence
from pathlib import Path

from pytest_llmperf.judge import load_curve
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.measurement import label
from pytest_llmperf.records.parts import noun
from pytest_llmperf.records.units import percent, some
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.report import advice, changes, details, explanation, load, wording
from pytest_llmperf.report.lines import printable
from pytest_llmperf.report.page import bars, flames, parts, processes, timeline, trend, under_load
from pytest_llmperf.store import shards
from pytest_llmperf.store.run_file import Run


def render(runs: Sequence[Run], baselines: Path | None) -> str:
    """The oldest run comes first. The page is about the last outcome of each measurement, and the rest is its trend."""
    try:
        import jinja2
    except ModuleNotFoundError:
        raise InputError(
            'The page needs jinja2. In the clone of pytest-llmperf, run: pip install ".[report]"'
        ) from None
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printed,
    )
    environment.globals.update(
        advice=advice,
        bars=bars,
        changes=changes,
        details=details,
        noun=noun,
        explanation=explanation,
        flames=flames,
        label=label,
        load=load,
        load_curve=load_curve,
        under_load=under_load,
        percent=percent,
        processes=processes,
        parts=parts,
        slot=shards.slot,
        timeline=timeline,
        wording=wording,
    )
    run = shards.latest(runs)
    outcomes = wording.urgent_first(run.tests)
    return environment.get_template("page.html").render(
        run=run,
        outcomes=outcomes,
        trends=trend.of_all(runs, baselines),
        finished={shards.slot(outcome.measurement): each.finished for each in runs for outcome in each.tests},
        compared=_compared(outcomes),
        columns=wording.columns(outcomes),
        machines=wording.machines(outcomes),
    )


def _compared(outcomes: Sequence[Outcome]) -> list[str]:
    """For the whole run: the commits, and what ran in turns with it."""
    new = dict.fromkeys(commit[:8] for each in outcomes if (commit := each.measurement.commit))
    old = dict.fromkeys(each.code.old_commit[:8] for each in outcomes if each.code and each.code.old_commit)
    against = dict.fromkeys(each.paired.against for each in outcomes if each.paired)
    commits = " \N{RIGHTWARDS ARROW} ".join(dict.fromkeys(some(each) for each in (old, new) if each))
    return [*([f"commit {commits}"] if new else []), *([f"in pairs against {some(against)}"] if against else [])]


def _printed(value: object) -> object:
    """Every float in a template is a place in a plot. Markup is a subclass of str, and stays as it is."""
    if isinstance(value, float):
        return round(value, 2)
    return printable(value) if type(value) is str and not value.isprintable() else value
