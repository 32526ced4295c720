"""A set of prompts: each against itself."""

from pytest_llmperf.judge.prompts import figure_of_each
from pytest_llmperf.records.metrics import METRICS
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.report import changes, wording
from pytest_llmperf.report.page.plot import Plot


def of(outcome: Outcome) -> Plot | None:
    """Of the metric in question, or else of the first in the table."""
    measurement = outcome.measurement
    names = (name for name in (*changes.in_question(outcome), *wording.columns([outcome])) if METRICS[name].of_trial)
    if len(measurement.prompts) < 2 or not (name := next(names, None)):
        return None
    before = outcome.reference.prompts.get(name, ()) if outcome.reference else ()
    part = outcome.slower_prompts.get(name)
    unit, factor = wording.axis(outcome, name)
    dots = [
        ("worse" if kind == "after" and part and place in part.places else kind, prompt, value)
        for kind, values in (("before", before), ("after", figure_of_each(name, measurement)))
        for place, (prompt, value) in enumerate(zip(measurement.prompts, values, strict=False))
        if value
    ]
    if not dots:
        return None
    title = f"{wording.title(name, [outcome])} in {unit}, by the number of the prompt"
    plot = Plot.around(title, [(number, value * factor) for _, (number, _), value in dots])
    for kind, (number, characters), value in dots:
        text = f"#{number}, {characters:,} characters: {wording.amount(outcome, name, value)}"
        plot.dots.append(plot.mark(kind, (number, value * factor), text))
    return plot
