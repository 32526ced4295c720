"""A measurement against its baseline. The plugin and `llmperf compare` both judge here."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from pytest_llmperf.explain import findings, speed_limit, stages
from pytest_llmperf.explain.causes import find_causes
from pytest_llmperf.judge import (
    ageing,
    comparability,
    curve,
    curve_rule,
    drift,
    lost,
    prompt_sets,
    race,
    rule,
    work_rule,
)
from pytest_llmperf.judge import paired as paired_rule
from pytest_llmperf.judge.judgement import figures, leading
from pytest_llmperf.judge.machine_state import describe_machine
from pytest_llmperf.machine import packages, source
from pytest_llmperf.records.formulas import spread_us, waits_by_position
from pytest_llmperf.records.measurement import Machine, Measurement, Packages, Source
from pytest_llmperf.records.metrics import METRICS, Tolerances, gates
from pytest_llmperf.records.samples import VARIED_OUTPUT
from pytest_llmperf.records.units import some
from pytest_llmperf.records.verdicts import CodeChange, Judgement, Outcome, Reference, Verdict
from pytest_llmperf.store.baseline_file import Baseline

_NAMED_VARIABLES = 5
_ALARM = {"pass": 0, "inconclusive": 1, "regressed": 2}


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
    """With `paired`, the baseline is the old side of a paired run, and its processes pair up with the run's.

    `unchanged` says that code and packages are known to be those of the baseline, so that a pass takes less proof.
    """
    tolerances = gates(run, tolerances)
    judgement = _without_comparing(run, baseline, other_machines)
    compared = baseline if judgement is None else None
    before, causes = compared.processes if compared else (), tuple[str, ...]()
    if judgement is None:
        assert baseline is not None
        judgement, causes = _compare(run, baseline, tolerances, paired=paired, unchanged=unchanged)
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
        reference=_reference(compared, tolerances) if compared else None,
        machine_state=judgement.machine_state,
        **differences(baseline, run, old_packages, new_packages),
        findings=findings.of(run, limit),
        speed_limit=limit,
        notes=(*_own_notes(run, compared), *(comparability.notes(compared, run) if compared else ())),
        suspect=judgement.suspect,
        tolerances=dict(tolerances),
        measurement=run,
    )


def differences(
    old: Measurement | None,
    new: Measurement,
    old_packages: Packages | None,
    new_packages: Packages | None,
    root: Path | None = None,
) -> dict[str, Any]:
    """The fields of an outcome that name what was compared. Files that `new` did not load are looked up in `root`."""
    changed = packages.changes(old_packages, new_packages) if old_packages and new_packages else None
    if old is None or new.source is None:
        return {"changed": changed}
    then = old.source or Source()
    files = source.changes(then, new.source, new.id, root) if then.files else None
    return {"changed": changed, "code": CodeChange(then.commit, new.source.commit, files)}


def idle_gates(tolerance: object, outcomes: Sequence[Outcome]) -> str | None:
    """An error, if a flag gates a further metric that no measurement has."""
    asked = [name for name in tolerance if METRICS[name].tolerance is None] if isinstance(tolerance, Mapping) else []
    known = {name for outcome in outcomes for name, each in outcome.metrics.items() if each.value is not None}
    idle = [name for name in asked if name not in known]
    return f"The tolerance gates {some(idle)}, which no measurement has. Leave that out." if idle and known else None


def races(outcomes: Iterable[Outcome]) -> list[list[Outcome]]:
    """The sides of each `compare()` that has two or more with times."""
    groups: dict[tuple[object, ...], list[Outcome]] = {}
    for outcome in outcomes:
        if (entrant := outcome.measurement.entrant) and outcome.measurement.processes:
            groups.setdefault((outcome.id, entrant.race, outcome.measurement.machine), []).append(outcome)
    return [sides for sides in groups.values() if len(sides) > 1]


def with_ratios(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """With each side of a `compare()` set against its first."""
    found = {
        side.key: race.ratios(side.measurement, first.measurement) for first, *rest in races(outcomes) for side in rest
    }
    return [replace(each, ratios=found[each.key]) if each.key in found else each for each in outcomes]


def _without_comparing(
    run: Measurement, baseline: Measurement | None, other_machines: Sequence[Machine]
) -> Judgement | None:
    if run.problem or not run.processes:
        reason, message = (run.problem.reason, run.problem.message) if run.problem else ("no_output", "No trial ran.")
        return Judgement(verdict="invalid", reason=reason, message=message, metrics={})
    if baseline is None or not baseline.processes:
        if run.machine and other_machines:
            nearest = min((comparability.hardware_differences(other, run.machine) for other in other_machines), key=len)
            message = f"There is no baseline for this machine. The nearest differs in {'; '.join(nearest)}."
            return _uncompared(run, "new", "other_hardware", message)
        return _uncompared(run, "new", "no_baseline", "There is no baseline yet.")
    if how_lost := lost.stream(baseline, run):
        return _uncompared(run, "regressed", lost.REASON, how_lost)
    stale = comparability.staleness(baseline, run)
    return _uncompared(run, "stale", stale.reason, stale.message) if stale else None


def _compare(
    run: Measurement, baseline: Measurement, tolerances: Tolerances, *, paired: bool, unchanged: bool
) -> tuple[Judgement, tuple[str, ...]]:
    by_rule = _by_pairs if paired else partial(_by_stored_times, unchanged=unchanged)
    tolerances = comparability.for_these_items(baseline, run, tolerances)
    judgement, causes = by_rule(run, baseline, tolerances)
    if trend := ageing.trend(*prompt_sets.levelled("latency_s", baseline, run), tolerances):
        late = by_rule(ageing.late_part(run), ageing.late_part(baseline), tolerances)
        judgement, causes = max(late, (judgement, causes), key=lambda each: _ALARM.get(each[0].verdict, -1))
        causes = (trend, *causes) if judgement.verdict == "regressed" else causes
    judgement = lost.judge(judgement, baseline, run, tolerances, paired=paired)
    if judgement.verdict == "regressed" or judgement.reason == "nothing_to_compare":
        return judgement, causes
    if stale := comparability.undeclared_staleness(baseline, run):
        return _uncompared(run, "stale", stale.reason, stale.message), ()
    if not paired and judgement.verdict != "inconclusive" and comparability.other_hardware(baseline, run):
        message = "It is no slower than the baseline, but that is from other hardware, which could hide a slowdown."
        return replace(judgement, verdict="inconclusive", reason="other_hardware", message=message), causes
    return judgement, causes


def _by_pairs(run: Measurement, old: Measurement, tolerances: Tolerances) -> tuple[Judgement, tuple[str, ...]]:
    """Pairs need no help from the counted work, which only names the causes."""
    judgement = _by_prompt(old, run, tolerances, partial(paired_rule.judge, carried=_carried(old)))
    return judgement, _causes(judgement, old, run)


def _by_stored_times(
    run: Measurement, baseline: Measurement, tolerances: Tolerances, *, unchanged: bool
) -> tuple[Judgement, tuple[str, ...]]:
    by_kind = curve_rule.judge if run.is_sweep else partial(rule.judge, kind=run.kind)
    how: dict[str, Any] = {"carried": _carried(baseline), "drifts": drift.can_drift(baseline), "unchanged": unchanged}
    judgement = _by_prompt(
        baseline, run, tolerances, lambda old, new, its: by_kind(old.processes, new.processes, its, **how)
    )
    counted = prompt_sets.of_longest(baseline), prompt_sets.of_longest(run)
    judgement = work_rule.confirm(judgement, *counted)
    causes = _causes(judgement, baseline, run)
    return work_rule.clear(judgement, *counted, has_cause=bool(causes)), causes


def _by_prompt(old: Measurement, new: Measurement, tolerances: Tolerances, by_rule: prompt_sets.Rule) -> Judgement:
    return prompt_sets.judge(old, new, tolerances, by_rule) if new.prompts else by_rule(old, new, tolerances)


def _carried(baseline: Measurement) -> dict[str, float]:
    return baseline.carried if isinstance(baseline, Baseline) else {}


def _causes(judgement: Judgement, baseline: Measurement, run: Measurement) -> tuple[str, ...]:
    if not (worse := leading(judgement.metrics, work_rule.looks_worse(judgement.metrics))):
        return ()
    if part := next((judgement.slower_prompts[name] for name in worse if name in judgement.slower_prompts), None):
        baseline, run = prompt_sets.only(baseline, part.places), prompt_sets.only(run, part.places)
    if "slow_calls_s" in worse:
        baseline, run = prompt_sets.levelled("latency_s", baseline, run)
    sure = judgement.verdict == "regressed"
    grown = stages.grown(stages.figures(run.processes, baseline.processes)) if sure else ()
    return *grown, *find_causes(baseline, run, worse, sure=sure)


def _reference(baseline: Measurement, tolerances: Tolerances) -> Reference:
    processes, names = baseline.processes, [name for name in tolerances if baseline.kind in METRICS[name].kinds]
    figures = {name: [METRICS[name].value([process]) for process in processes] for name in names}
    known = {name: tuple(each for each in values if each is not None) for name, values in figures.items()}
    waits = () if baseline.kind != "stream" else np.median(waits_by_position(baseline.trials), axis=0)
    return Reference(
        processes={name: each for name, each in known.items() if each},
        waits_us=tuple(map(int, waits)),
        spread_us=spread_us(processes),
        prompts={name: each for name in names if any(each := prompt_sets.figure_of_each(name, baseline))},
        carried=tuple(name for name, factor in _carried(baseline).items() if factor > 1),
    )


def _own_notes(run: Measurement, baseline: Measurement | None) -> Iterator[str]:
    yield from comparability.standing_notes(baseline, run)
    yield from run.work.notes if run.work else ()
    if any(process.output == VARIED_OUTPUT for process in run.processes):
        yield "Greedy output differs between trials of one input: a kernel is not deterministic, or state is left over."


def _uncompared(run: Measurement, verdict: Verdict, reason: str, message: str) -> Judgement:
    metrics, state = figures(run.kind, (), run.processes), describe_machine((), run.processes)
    return Judgement(verdict=verdict, reason=reason, message=message, metrics=metrics, machine_state=state)
