"""The measurements of one test in one process: from its arguments to the results that it gets back."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from pytest_llmperf.backends.pytorch import devices
from pytest_llmperf.judge.variants import unequal_work
from pytest_llmperf.machine import nvml, packages
from pytest_llmperf.machine.identity import identify
from pytest_llmperf.measure.answers.notebook import parse_same_answers
from pytest_llmperf.measure.deadline import Deadline
from pytest_llmperf.measure.load import plan as load_plan
from pytest_llmperf.measure.load.plan import LoadPlan
from pytest_llmperf.measure.stages import Stages
from pytest_llmperf.measure.trials import TrialPlan
from pytest_llmperf.measure.work.profiled_run import count_work
from pytest_llmperf.plugin import keywords
from pytest_llmperf.plugin.results.curve import Curve
from pytest_llmperf.plugin.results.load import LoadCurve, LoadResult
from pytest_llmperf.plugin.results.race import Race, is_undecided
from pytest_llmperf.plugin.results.result import MoreTrials, Result, why_unknown
from pytest_llmperf.plugin.targets import Target, Targets
from pytest_llmperf.plugin.timing import Timing, WorkerState, refusal
from pytest_llmperf.plugin.work import in_conversations
from pytest_llmperf.records.errors import InputError, InvalidMeasurementError
from pytest_llmperf.records.limits import MAX_NEW_TOKENS, MAX_TRIALS, whole_number
from pytest_llmperf.records.measurement import Measurement, Variant
from pytest_llmperf.records.metrics import METRICS, resolve_tolerances, value
from pytest_llmperf.records.workload import parse_depths
from pytest_llmperf.runner import policies
from pytest_llmperf.runner.messages import Counted, Measured, Pooled

__tracebackhide__ = True


class TestRecorder:
    def __init__(self, state: WorkerState, test_id: str, markers: Sequence[Mapping[str, Any]]) -> None:
        """`markers` holds the keywords of each marker, the closest first."""
        for marker in markers:
            keywords.check(marker, keywords.MARKER_KEYWORDS, "marker keyword")
            if not isinstance(marker.get("exclusive"), bool | None):
                raise InputError(f"exclusive must be True or False, not {marker['exclusive']!r:.60}.")
        self.stages = Stages()
        self.names: set[str | None] = set()
        self.count_later = False
        self._results: list[Result | Curve | Race | LoadCurve] = []
        self._state, self._settings, self._test_id = state, state.settings, test_id
        self._marker = keywords.merge(*markers)
        self._targets = Targets(self._marker, state.settings, state.pool, state.met, self.stages)

    @property
    def undecided(self) -> bool:
        return any(is_undecided(each) for each in self._results if isinstance(each, Race))

    def only_result(self) -> Result:
        if len(self._results) > 1:
            raise InputError("This test has several measurements. Assert on the result that measure() returned.")
        result = self._results[0] if self._results else self.measure(None, {})
        if not isinstance(result, Result):
            raise InputError(
                f"This test has no single result. Assert on the {type(result).__name__} that was returned."
            )
        return result

    def measure(self, target_given: object, given: Mapping[str, Any]) -> Result:
        keywords.check(given, keywords.MEASURE_KEYWORDS, "keyword of measure()")
        name, timing = self._unused(self._name(given)), self._timing(given)
        target = self._targets.repeated(target_given, given)
        (pooled,) = self._take(timing, [(self._untimed(name, target), target)])
        self._results.append(result := self._result(pooled, partial(timing.more_trials, target)))
        return result

    def sweep(self, target_given: object, depths_given: object, new_tokens: object, given: Mapping[str, Any]) -> Curve:
        name, timing = self._unused(self._name(given)), self._timing(given)
        tokens = whole_number("new_tokens", new_tokens, least=2, most=MAX_NEW_TOKENS)
        target = self._targets.sweep(target_given, parse_depths(depths_given, tokens), tokens)
        (pooled,) = self._take(timing, [(self._untimed(name, target), target)])
        curve = Curve(
            pooled.measurement,
            lambda part: self._result(replace(pooled, measurement=part)),
            check_limits=self._state.job.check_limits,
        )
        self._results.append(curve)
        return curve

    def compare(self, sides_given: object, given: Mapping[str, Any]) -> Race:
        keywords.check(given, keywords.MEASURE_KEYWORDS, "keyword of compare()")
        comparison, timing = self._name(given), self._timing(given)
        targets = self._targets.sides(sides_given, given)
        sides = [
            (
                self._untimed(
                    self._unused(label if comparison is None else f"{comparison}/{label}"),
                    target,
                    Variant(label, comparison),
                ),
                target,
            )
            for label, target in targets.items()
        ]
        taken = self._take(timing, sides)
        by_label = {
            label: (each.measurement, self._result(each, partial(timing.more_trials, target)))
            for (label, target), each in zip(targets.items(), taken, strict=True)
        }
        finished = Race(by_label, check_limits=self._state.job.check_limits, may_repeat=taken[0].may_repeat)
        self._results.append(finished)
        return finished

    def under_load(
        self, target_given: object, load: Mapping[str, Any], given: Mapping[str, Any]
    ) -> LoadResult | LoadCurve:
        if "trials" in given:
            raise InputError("under_load() takes requests= in place of trials=.")
        keywords.check(given, keywords.UNDER_LOAD_KEYWORDS, "keyword of under_load()")
        name, timing = self._name(given), self._timing(given)
        plans = load_plan.parse(**load, name=name, budget_s=self._settings.budget_s)
        targets = self._targets.under_load(target_given, given, plans)
        if self._targets.is_remote(targets[0]):
            self._announce([in_conversations(each, targets[0].conversations) for each in plans], timing.plan.warmup)
        results = {}
        for plan, target in zip(plans, targets, strict=True):
            level = plan.level
            own = self._unused(name if level.curve is None else "/".join(filter(None, [name, str(level)])))
            untimed = replace(self._untimed(own, target), level=level)
            (pooled,) = self._take(timing, [(untimed, target)])
            requests, check = self._state.requests[untimed.key], self._state.job.check_limits
            results[level] = LoadResult(pooled.measurement, pooled.machine_state, requests, check_limits=check)
        self._results.append(found := results[level] if level.curve is None else LoadCurve(results))
        return found

    def _announce(self, plans: Sequence[LoadPlan], warmup: int | None) -> None:
        if not plans[0].requests:
            raise InputError("A server on another machine may charge for each request. Say how many with requests=.")
        settings, each = self._settings, sum(plan.most_sent(warmup) for plan in plans)
        alone, paired = policies.most_under_load(settings)
        if self._state.job.number == 1 and not self._state.timing_over:
            unless = f" ({each * alone:,} unless the old code is run too)" if alone and paired else ""
            self._state.pool.progress(
                f"sending the server up to {each:,} requests from each process, "
                f"and up to {each * (alone + paired):,} in all{unless}"
            )

    def _take(self, timing: Timing, sides: Sequence[tuple[Measurement, Target]]) -> list[Pooled]:
        state, measurements = self._state, [untimed for untimed, _ in sides]
        keys = {untimed.key for untimed in measurements}
        if not (state.timing_over and keys <= state.timed):
            measurements = _noting_unequal_work(timing.of(sides))
        state.timed |= keys
        self.names |= {name for _, name in keys}
        return [self._hand_in(timing, each, target) for each, (_, target) in zip(measurements, sides, strict=True)]

    def _hand_in(self, timing: Timing, measurement: Measurement, target: Target) -> Pooled:
        state = self._state
        pooled: Pooled = state.ask(Measured(measurement, timing.tolerances))
        if pooled.measurement.problem:
            raise refusal(pooled.measurement.problem)
        if state.job.check_limits:
            with timing.refusing(replace(measurement, processes=())):
                _require_known(timing.named, pooled.measurement)
        on_gpu = bool(devices.cuda_in_use())
        if pooled.count and on_gpu and not (state.timing_over or self._settings.in_process):
            self.count_later = True
        elif pooled.count:
            with timing.refusing(replace(measurement, processes=())):
                (subject, plan), may_trace = (
                    target.to_count(pooled.measurement, timing.plan),
                    on_gpu and state.timing_over,
                )
                counted = count_work(pooled.measurement, subject, plan, on_gpu=may_trace, with_trace=pooled.with_trace)
            pooled = state.ask(Counted(measurement.key, *counted))
        return pooled

    def _result(self, pooled: Pooled, more_trials: MoreTrials | None = None) -> Result:
        result = Result(
            pooled.measurement, pooled.machine_state, check_limits=self._state.job.check_limits, more_trials=more_trials
        )
        result.answer_drift = pooled.answer_drift
        return result

    def _untimed(self, name: str | None, target: Target, variant: Variant | None = None) -> Measurement:
        return Measurement(
            id=self._test_id,
            name=name,
            kind=target.kind,
            declared=target.declared,
            prompts=tuple((each.number, each.characters) for each in target.prompts),
            conversations=target.conversations,
            variant=variant,
            machine=identify(self._settings.machine),
            environment=packages.digest(packages.installed()),
            driver=nvml.driver_version(),
        )

    def _name(self, given: Mapping[str, Any]) -> str | None:
        name = keywords.merge(given, self._marker).get("name")
        if not (name is None or (isinstance(name, str) and name)):
            raise InputError(f"name must be a non-empty string, not {name!r:.60}.")
        return name

    def _unused(self, name: str | None) -> str | None:
        if name in self.names:
            which = "without a name" if name is None else f"named {name!r}"
            raise InputError(f"This test already has a measurement {which}. Give each its own name=.")
        return name

    def _timing(self, given: Mapping[str, Any]) -> Timing:
        merged, settings = keywords.merge(given, self._marker), self._settings
        setup = merged.get("setup")
        if setup is not None and not callable(setup):
            raise InputError(f"setup must be a callable that takes no arguments, not {setup!r:.60}.")
        trials = whole_number("trials", merged["trials"], most=MAX_TRIALS) if "trials" in merged else None
        warmup = whole_number("warmup", merged["warmup"], least=0, most=MAX_TRIALS) if "warmup" in merged else None
        deadline = Deadline(settings.timeout_s, not settings.in_process)
        plan = TrialPlan(deadline, warmup, setup, self.stages, parse_same_answers(merged.get("same_answers")))
        tolerances = resolve_tolerances(given.get("tolerance"), self._marker.get("tolerance"), *settings.tolerances)
        own = (each for each in (given.get("tolerance"), self._marker.get("tolerance")) if isinstance(each, Mapping))
        return Timing(self._state, plan, tolerances, trials, tuple(name for each in own for name in each))


def _require_known(named: Sequence[str], measurement: Measurement) -> None:
    """A gate on a figure that cannot be had would never fail."""
    for name in named:
        if measurement.kind in METRICS[name].kinds and value(name, measurement) is None:
            why = why_unknown(name, measurement.kind)
            message = f"tolerance= names {name}, which is unknown: {why}. Provide what it needs, or leave it out."
            raise InvalidMeasurementError("unknown_metric", message)


def _noting_unequal_work(sides: list[Measurement]) -> list[Measurement]:
    processes = {each.variant.label: each.processes[0] for each in sides if each.variant}
    if not (found := list(unequal_work(processes)) if processes else []):
        return sides
    note = f"Warning: the sides did unequal work. They differ in {'; '.join(found)}."
    return [replace(sides[0], notes=(*sides[0].notes, note)), *sides[1:]]
