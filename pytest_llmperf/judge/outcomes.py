"""A measurement against its baseline. The plugin and `llmperf compare` both judge here."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from msgspec.structs import replace

from pytest_llmperf.explain import findings, speed_limit, stages
from pytest_llmperf.explain.causes import find_causes
from pytest_llmperf.judge import answers, comparability, curve, variants
from pytest_llmperf.judge.figures import leading
from pytest_llmperf.judge.rule import compare, looks_worse, without_comparing
from pytest_llmperf.judge.sides import Sides
from pytest_llmperf.machine import packages, source
from pytest_llmperf.records import parts
from pytest_llmperf.records.answers import CHANGED, DRIFT
from pytest_llmperf.records.formulas import spread_us, waits_by_position
from pytest_llmperf.records.measurement import Machine, Measurement, Packages, Source
from pytest_llmperf.records.metrics import METRICS, Tolerances, gates
from pytest_llmperf.records.samples import VARIED_OUTPUT
from pytest_llmperf.records.units import duration, some
from pytest_llmperf.records.verdicts import CodeChange, Judgement, Outcome, Reference
from pytest_llmperf.store.baseline_file import Baseline

_NAMED_VARIABLES = 5


def judge(
    run: Measurement,
    baseline: Measurement | None,
    tolerances: Tolerances,
    *,
    old_packages: Packages | None = None,
    new_packages: Packages | None = None,
    other_machines: Sequence[Machine] = (),
    paired: bool = False,
    unchanged: bool = False,
) -> Outcome:
    """With `paired`, the baseline is an old side that ran too, and its processes pair up with the run's.

    `unchanged` says that code and packages are known to be those of the baseline, so that a pass takes less proof.
    """
    tolerances = gates(run, tolerances)
    judgement = without_comparing(run, baseline, other_machines)
    compared = baseline if judgement is None else None
    before, causes = compared.processes if compared else (), tuple[str, ...]()
    found = answers.compare(compared, run) if compared else answers.Found()
    if judgement is None:
        assert baseline is not None
        judgement = compare(Sides(baseline, run, paired, unchanged), tolerances, found)
        causes = (*found.causes * found.fails, *_causes(judgement, baseline, run))
        if judgement.verdict == "regressed" and (names := source.changed_variables(baseline.source, run.source)):
            causes = (*causes, f"{'variables' if names[1:] else 'variable'} changed: {some(names, _NAMED_VARIABLES)}")
    limit = speed_limit.of(run)
    return Outcome(
        id=run.id,
        name=run.name,
        verdict=judgement.verdict,
        reason=judgement.reason,
        message=judgement.message,
        causes=causes,
        metrics=judgement.metrics,
        stages=stages.figures(run.processes, before),
        slower_prompts=judgement.slower_prompts,
        curve=curve.describe(run.processes, before, judgement.worse if judgement.verdict == "regressed" else None)
        if run.is_sweep and run.processes
        else None,
        answers=found.lines,
        answers_changed=found.changed,
        reference=_reference(compared, run, tolerances) if compared else None,
        machine_state=judgement.machine_state,
        **differences(baseline, run, old_packages, new_packages),
        findings=findings.of(run, limit),
        speed_limit=limit,
        notes=(*_own_notes(run, compared), *(_notes(compared, run, found, judgement) if compared else ())),
        needs_more=judgement.needs_more,
        tolerances=dict(tolerances),
        measurement=run,
    )


def by_answers_alone(outcome: Outcome, elsewhere: Sequence[Measurement]) -> Outcome | None:
    """For a run whose baselines are all from other machines: a regression, if its answers match none of theirs."""
    run = outcome.measurement
    known = [answers.compare(each, run) for each in elsewhere if each.answers]
    if not (known and all(each.fails for each in known)):
        return None
    found = known[0]
    return replace(
        outcome,
        verdict="regressed",
        reason=CHANGED,
        message=found.lines[0],
        causes=found.causes,
        metrics=outcome.metrics | ({DRIFT: found.metric} if found.metric else {}),
        answers=found.lines,
        answers_changed=True,
    )


def differences(
    old: Measurement | None,
    new: Measurement,
    old_packages: Packages | None,
    new_packages: Packages | None,
    root: Path | None = None,
) -> dict[str, Any]:
    """An outcome's fields for changed packages and code. Files that `new` did not load are looked up in `root`."""
    changed = packages.changes(old_packages, new_packages) if old_packages and new_packages else None
    if old is None or new.source is None:
        return {"changed": changed}
    then = old.source or Source()
    files = source.changes(then, new.source, new.id, root) if then.files else None
    return {"changed": changed, "code": CodeChange(then.commit, new.source.commit, files)}


def idle_gates(tolerance: object, outcomes: Sequence[Outcome]) -> str | None:
    """An error message if the user gave a tolerance for an optional metric that no measurement has."""
    asked = [name for name in tolerance if METRICS[name].tolerance is None] if isinstance(tolerance, Mapping) else []
    known = {name for outcome in outcomes for name, each in outcome.metrics.items() if each.value is not None}
    idle = [name for name in asked if name not in known]
    return f"The tolerance gates {some(idle)}, which no measurement has. Remove it." if idle and known else None


def comparisons(outcomes: Iterable[Outcome]) -> list[list[Outcome]]:
    """The variants of each `compare()` in which two or more have times."""
    groups: dict[tuple[object, ...], list[Outcome]] = {}
    for outcome in outcomes:
        if (variant := outcome.measurement.variant) and outcome.measurement.processes:
            groups.setdefault((outcome.id, variant.comparison, outcome.measurement.machine), []).append(outcome)
    return [sides for sides in groups.values() if len(sides) > 1]


def with_ratios(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """The outcomes, with each variant of a `compare()` given its ratios to the first variant."""
    found = {
        side.key: replace(
            side,
            ratios=variants.ratios(side.measurement, first.measurement),
            drift_from_first=answers.between_variants(first.measurement, side.measurement),
        )
        for first, *rest in comparisons(outcomes)
        for side in rest
    }
    return [found.get(each.key, each) for each in outcomes]


def _causes(judgement: Judgement, baseline: Measurement, run: Measurement) -> tuple[str, ...]:
    if not (worse := leading(judgement.metrics, looks_worse(judgement.metrics))):
        return ()
    trend: tuple[str, ...] = ()
    if part := next((judgement.slower_prompts[name] for name in worse if name in judgement.slower_prompts), None):
        baseline, run = parts.only(baseline, part.places), parts.only(run, part.places)
    elif judgement.is_late and judgement.verdict == "regressed":
        trend = (_trend(parts.levelled(baseline, run)[1]),)
        baseline, run = _last_quarter(baseline), _last_quarter(run)
    if "slow_calls_s" in worse:
        baseline, run = parts.levelled(baseline, run)
    sure = judgement.verdict == "regressed"
    grown = stages.grown(stages.figures(run.processes, baseline.processes)) if sure else ()
    return *trend, *grown, *find_causes(baseline, run, worse, sure=sure)


def _trend(run: Measurement) -> str:
    longest = max((process.trials for process in run.processes), key=len)
    quarter = len(longest) // 4
    first, last = (duration(median(each.whole_us for each in end)) for end in (longest[:quarter], longest[-quarter:]))
    return f"trend: calls grow slower, from {first} at first to {last} by the last of {len(longest):,}"


def _last_quarter(side: Measurement) -> Measurement:
    late = (replace(each, trials=each.trials[-(len(each.trials) // 4) :]) for each in side.processes)
    return replace(side, processes=tuple(late))


def _reference(baseline: Measurement, run: Measurement, tolerances: Tolerances) -> Reference:
    processes, names = baseline.processes, [name for name in tolerances if baseline.kind in METRICS[name].kinds]
    figures = {name: [METRICS[name].value([process]) for process in processes] for name in names}
    known = {name: tuple(each for each in values if each is not None) for name, values in figures.items()}
    waits = () if baseline.kind != "stream" else np.median(waits_by_position(baseline.trials), axis=0)
    carried = baseline.carried if isinstance(baseline, Baseline) else {}
    return Reference(
        processes={name: each for name, each in known.items() if each},
        waits_us=tuple(map(int, waits)),
        spread_us=spread_us(processes),
        prompts={name: each for name in names if any(each := parts.figure_of_each(name, baseline))},
        exchanges=parts.exchanges(baseline),
        stacks=baseline.work.stacks if baseline.work and run.work else (),
        carried=tuple(name for name, factor in carried.items() if factor > 1),
    )


def _notes(baseline: Measurement, run: Measurement, found: answers.Found, judgement: Judgement) -> Iterator[str]:
    yield from comparability.notes(baseline, run)
    if found.changed and judgement.verdict != "regressed":
        yield (
            f"{found.lines[0]} No speed-up counts until you keep the new answers with `llmperf accept`. "
            "To fail the test on changed answers, set same_answers=True."
        )
    outputs = [{process.output for process in side.processes} for side in (baseline, run)]
    if not (found.metric or outputs[0] & outputs[1] or {None, VARIED_OUTPUT} & (outputs[0] | outputs[1])):
        yield "The output changed too. Check which side is right: the faster one may be the wrong one."


def _own_notes(run: Measurement, baseline: Measurement | None) -> Iterator[str]:
    yield from comparability.standing_notes(baseline, run)
    yield from run.work.notes if run.work else ()
    if any(process.output == VARIED_OUTPUT for process in run.processes):
        yield "Greedy output differs between trials of one input: a kernel is not deterministic, or state is left over."
