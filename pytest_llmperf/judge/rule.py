"""The rule that turns a comparison of two sides into a verdict. `_rule` has it for a timing.

Each metric, each part and each kind of lost output gets its own verdict. The worst one counts.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace as replace_field
from typing import NamedTuple

from msgspec.structs import replace

from pytest_llmperf.judge import comparability, counts, lost
from pytest_llmperf.judge.answers import Found
from pytest_llmperf.judge.estimate import FULL_RUN, LEAST_GATE, Estimate, Timing, timings
from pytest_llmperf.judge.figures import deciding, figures
from pytest_llmperf.judge.gate import share
from pytest_llmperf.judge.machine_state import describe_machine
from pytest_llmperf.judge.messages import explain, shown_ratio
from pytest_llmperf.judge.parts import Part
from pytest_llmperf.judge.sides import Sides
from pytest_llmperf.records import parts
from pytest_llmperf.records.answers import CHANGED, DRIFT
from pytest_llmperf.records.measurement import Machine, Measurement
from pytest_llmperf.records.metrics import METRICS, Tolerances
from pytest_llmperf.records.verdicts import BEST_TO_WORST, Judgement, MetricVerdict, SlowerParts, Verdict

# The confidence that a change is above zero. It is strict, since a test has several metrics, and pairs are tested after
# every few turns.
_SURE, _SURE_IN_PAIRS = 0.995, 0.998
# With few degrees of freedom, Student's quantile would let even a gross slowdown pass. This many standard errors are
# always enough.
_MOST_ERRORS = 5
# The confidence that a real change is also beyond the gate. With much more, a 10% slowdown would seldom fail a 5% gate.
_LIKELY = 0.8
# The gate's slack once all workers have run, if code and packages are known to be those of the baseline.
_SLACK_IF_UNCHANGED = 0.16

_SPEED = "tokens_per_second"
_WORSE = {"bytes": "more_memory", "cores": "more_cpu", "share": "more_errors"}
_GREEN_TO_RED = ("improved", "pass", "inconclusive", "regressed")


class _Ruling(NamedTuple):
    verdict: Verdict
    reason: str
    message: str = ""
    may_settle: bool = False
    """More workers or trials could settle it."""


class _Judged(NamedTuple):
    shown: MetricVerdict
    may_settle: bool = True
    part: Part | None = None


def without_comparing(
    run: Measurement, baseline: Measurement | None, other_machines: Sequence[Machine]
) -> Judgement | None:
    """The judgement of a run that is invalid, or has no baseline that fits. `None` if it can be compared."""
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


def compare(sides: Sides, tolerances: Tolerances, answers: Found) -> Judgement:
    old, new = sides.old, sides.new
    metrics, gates = (
        figures(new.kind, old.processes, new.processes),
        comparability.for_these_items(old, new, tolerances),
    )
    judged = {
        name: _of_metric(name, replace(shown, tolerance=gates[name]), sides)
        for name, shown in metrics.items()
        if name in gates and new.kind not in METRICS[name].ungated_in and None not in (shown.value, shown.baseline)
    }
    if answers.changed:  # Speed counts only for the same answers.
        judged = {name: _without_gain(each) for name, each in judged.items()}
    metrics |= {name: each.shown for name, each in judged.items()} | ({DRIFT: answers.metric} if answers.metric else {})
    rulings = [*_of_answers(sides, answers), *_rulings(sides, judged, tolerances)]
    # Among equally bad rulings, the first gives the message.
    worst = max(rulings, key=lambda each: BEST_TO_WORST.index(each.verdict))
    if worst.verdict == "stale":
        return _uncompared(new, "stale", worst.reason, worst.message)
    slower = {name: each.part for name, each in judged.items() if each.part}
    depths = (slower[_SPEED].members if _SPEED in slower else sorted(sides.depths)) if new.is_sweep else ()
    return Judgement(
        verdict=worst.verdict,
        reason=worst.reason,
        message=worst.message,
        metrics=metrics,
        # Both sides of a pair ran at the same time, so there is no earlier state of the machine to compare with.
        machine_state=describe_machine(() if sides.paired else old.processes, new.processes),
        needs_more=worst.verdict == "inconclusive" and any(each.may_settle for each in rulings),
        worse=(depths[0], depths[-1]) if depths and metrics[_SPEED].verdict == "regressed" else None,
        slower_prompts={
            name: _of_prompts(name, each, sides) for name, each in slower.items() if each.kind == "prompts"
        },
        is_late=any(each.kind == "late" and metrics[name].verdict == worst.verdict for name, each in slower.items()),
    )


def looks_worse(metrics: Mapping[str, MetricVerdict]) -> list[str]:
    """The metrics that regressed. If none did, the inconclusive ones whose figure is beyond the tolerance."""
    return [name for name, metric in metrics.items() if metric.verdict == "regressed"] or [
        name
        for name, metric in metrics.items()
        if metric.verdict == "inconclusive" and shown_ratio(name, metric) > 1 + (metric.tolerance or 0)
    ]


def threshold(estimate: Estimate, gate: float, *, of_a_gain: bool = False) -> float:
    """The smallest change that is surely above zero and likely beyond the gate, after the machine's allowance."""
    machine = estimate.may_hide if of_a_gain else estimate.may_add
    sure = min(estimate.margin(_SURE_IN_PAIRS if estimate.paired else _SURE), _MOST_ERRORS * estimate.error)
    return max(sure, gate + estimate.margin(_LIKELY)) + machine


def _rulings(sides: Sides, judged: Mapping[str, _Judged], tolerances: Tolerances) -> Iterator[_Ruling]:
    old, new = sides.old, sides.new
    if new.is_sweep and (loss := lost.of_reach(sides)):
        yield _of_loss(loss)
    has_speed = _SPEED in judged and judged[_SPEED].shown.verdict
    if lacks_speed := new.is_sweep and _SPEED in tolerances and not has_speed:  # Memory can fail it, but not clear it.
        why = "The speeds of the two curves cannot be compared. Measure both in the same way."
        why = why if sides.depths else "The two curves have no depth in common at which they can be compared."
        yield _Ruling("inconclusive", "nothing_to_compare", why)
    if name := deciding({name: each.shown for name, each in judged.items()}):
        shown, _, part = judged[name]
        may_settle = any(each.may_settle for each in judged.values() if each.shown.verdict == "inconclusive")
        yield _Ruling(shown.verdict or "pass", shown.reason or "", explain(name, shown, part, sides), may_settle)
    if loss := lost.of_output(sides):
        yield _of_loss(loss)
    if not name:
        yield _Ruling("inconclusive", "nothing_to_compare", "No metric with a tolerance was measured on both sides.")
    elif not lacks_speed and (stale := comparability.undeclared_staleness(old, new)):
        yield _Ruling("stale", stale.reason, stale.message)
    if message := lost.of_peak_memory(sides, tolerances):
        yield _Ruling("inconclusive", "unknown_metric", message)
    if not sides.paired and comparability.other_hardware(old, new):
        message = "No regression shows, but the baseline is from other hardware, which could hide one."
        yield _Ruling("inconclusive", "other_hardware", message)


def _of_answers(sides: Sides, answers: Found) -> Iterator[_Ruling]:
    if message := lost.answer(sides.old, sides.new):
        yield _Ruling("regressed", lost.REASON, message)
    if answers.fails:
        yield _Ruling("regressed", CHANGED, answers.lines[0])
    if answers.is_missing:
        yield _Ruling("inconclusive", "unknown_metric", answers.lines[0])


def _without_gain(judged: _Judged) -> _Judged:
    passed = replace(judged.shown, verdict="pass", reason="within_tolerance")
    return judged._replace(shown=passed) if judged.shown.verdict == "improved" else judged


def _of_loss(loss: lost.Loss) -> _Ruling:
    verdict: Verdict = "inconclusive" if loss.doubt else "regressed"
    return _Ruling(verdict, loss.doubt or loss.reason, loss.message, may_settle=bool(loss.doubt))


def _of_metric(name: str, shown: MetricVerdict, sides: Sides) -> _Judged:
    if counts.is_counted(name):
        return _Judged(_of_count(name, shown, counts.count(name, sides, shown.tolerance or 0.0)))

    def badness(each: _Judged) -> tuple[int, int]:
        """Among equal verdicts, a part that stands out is reported before the whole, and any other part after it."""
        return _GREEN_TO_RED.index(each.shown.verdict), 0 if each.part is None else 1 if each.part.stands_out else -1

    found = (_of_timing(shown, timing, sides) for timing in timings(name, sides, shown.tolerance or 0.0))
    return max(found, key=badness, default=_Judged(shown))


def _of_count(name: str, shown: MetricVerdict, count: counts.Count | None) -> MetricVerdict:
    is_memory = METRICS[name].unit == "bytes"
    if count is None:
        return replace(shown, reason="unlike_sources" if is_memory else None)
    ruling = _Ruling("pass", "within_tolerance")
    if count.is_worse and count.doubt:
        ruling = _Ruling("inconclusive", count.doubt)
    elif count.is_worse:
        ruling = _Ruling("regressed", _WORSE.get(METRICS[name].unit, "slower"))
    elif count.is_better:
        ruling = _Ruling("improved", "less_memory" if is_memory else "faster")
    shown = replace(shown, change=count.change, interval=count.interval, detectable=count.detectable)
    return replace(shown, verdict=ruling.verdict, reason=ruling.reason)


def _of_timing(shown: MetricVerdict, timing: Timing, sides: Sides) -> _Judged:
    ruling, (low, high) = _rule(timing, sides), timing.best.interval
    shown = replace(shown, change=share(timing.best.size), interval=(share(low), share(high)))
    shown = replace(shown, detectable=share(threshold(timing.best, timing.gate.worse)))
    return _Judged(replace(shown, verdict=ruling.verdict, reason=ruling.reason), ruling.may_settle, timing.part)


def _rule(timing: Timing, sides: Sides) -> _Ruling:
    """The verdict on one timing, from its steadiest reading.

    It is `regressed` if the change exceeds the `threshold`, and the raw clock is beyond the gate too. It is `pass` if
    the change is within the gate and its upper bound within the slack, and `improved` if it also mirrors a regression.
    Anything else is `inconclusive`.
    """
    best, clock, gate = timing.best, timing.clock, timing.gate
    if sides.paired and best.workers < 2:
        return _Ruling("inconclusive", "one_pair", may_settle=True)
    if best.size > threshold(best, gate.worse + best.luck) and clock.size > gate.worse:
        return _Ruling("regressed", "slower")
    is_fine = _is_fine(timing, sides)
    if is_fine and -best.size > threshold(best, gate.better + best.luck, of_a_gain=True) and -clock.size > gate.better:
        return _Ruling("improved", "faster")
    if is_fine:
        return _Ruling("pass", "within_tolerance")
    return _doubt(timing)


def _is_fine(timing: Timing, sides: Sides) -> bool:
    """The mean must pass too, since the steadiest reading can miss a cost that spares some tokens."""
    best, clock, gate = timing.best, timing.clock, timing.gate
    if clock.size - clock.margin(_LIKELY) > max(gate.worse, LEAST_GATE):
        return False
    if sides.unchanged and not sides.paired and best.workers >= FULL_RUN:
        return best.is_within(replace_field(gate, slack=max(gate.slack, _SLACK_IF_UNCHANGED)))
    return best.is_within(gate) and timing.mean.is_within(gate)


def _doubt(timing: Timing) -> _Ruling:
    """An inconclusive ruling. Its reason is the largest allowance that prevents a verdict, or else the noise."""
    best, gate = timing.best, timing.gate
    if best.luck and best.size > threshold(best, gate.worse):
        return _Ruling("inconclusive", "unconfirmed", may_settle=True)
    looks_slower = max(best.size, timing.clock.size) > gate.worse
    in_the_way = [
        (max(each.adds * looks_slower, each.hides * each.holds_up_a_pass), -place, each)
        for place, each in enumerate(best.allowances)
        if each.reason
    ]
    size, _, largest = max(in_the_way, default=(0.0, 0, None))
    if largest and largest.reason and size > best.error:
        outlasts_the_run = largest.lasting or (largest.reason == "host_drifts" and not looks_slower)
        return _Ruling("inconclusive", largest.reason, may_settle=not outlasts_the_run)
    if best.interval[0] > gate.worse:
        return _Ruling("inconclusive", "unconfirmed", may_settle=True)
    return _Ruling(
        "inconclusive", "near_tolerance" if timing.mean.margin() <= gate.slack else "too_noisy", may_settle=True
    )


def _of_prompts(name: str, part: Part, sides: Sides) -> SlowerParts:
    now, was = (METRICS[name].value(parts.only(side, part.members).processes) or 0 for side in (sides.new, sides.old))
    return SlowerParts(part.members, now, was)


def _uncompared(run: Measurement, verdict: Verdict, reason: str, message: str) -> Judgement:
    metrics, state = figures(run.kind, (), run.processes), describe_machine((), run.processes)
    return Judgement(verdict=verdict, reason=reason, message=message, metrics=metrics, machine_state=state)
