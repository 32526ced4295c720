"""The measurements of one test in one process."""

from collections.abc import Mapping, Sequence
from typing import Any

from pytest_llmperf.machine import nvml, packages
from pytest_llmperf.machine.identity import identify
from pytest_llmperf.measure.deadline import Deadline
from pytest_llmperf.measure.pacing import DEFAULT_BUDGET_S
from pytest_llmperf.measure.stages import Stages
from pytest_llmperf.measure.sweep import observe_sweep
from pytest_llmperf.measure.trials import Plan, observe
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.limits import MAX_NEW_TOKENS, MAX_TRIALS, whole_number
from pytest_llmperf.records.measurement import Entrant, Measurement
from pytest_llmperf.records.metrics import resolve_tolerances
from pytest_llmperf.records.verdicts import Outcome
from pytest_llmperf.records.workload import parse_depths
from pytest_llmperf.runner import judging
from pytest_llmperf.runner.metering import keywords, racing, targets
from pytest_llmperf.runner.metering.bench import Bench
from pytest_llmperf.runner.metering.case import Case
from pytest_llmperf.runner.public.curve import Curve
from pytest_llmperf.runner.public.race import Race
from pytest_llmperf.runner.public.result import Result

__tracebackhide__ = True


class Meter:
    def __init__(self, bench: Bench, test_id: str, markers: Sequence[Mapping[str, Any]]) -> None:
        """`markers` holds the keywords of each marker, the closest first."""
        for marker in markers:
            keywords.check(marker, keywords.MARKER_KEYWORDS, "marker keyword")
        self.stages = Stages()
        self._cases: dict[str | None, Case] = {}
        self._results: list[Result | Curve | Race] = []
        self._bench = bench
        self._settings = bench.settings
        self._test_id = test_id
        self._marker = keywords.merge(*markers)

    @property
    def outcomes(self) -> dict[str | None, Outcome]:
        judged = judging.with_ratios([case.outcome for case in self._cases.values() if case.outcome])
        return {outcome.name: outcome for outcome in judged}

    @property
    def count_later(self) -> bool:
        return any(case.count_later for case in self._cases.values())

    def only_result(self) -> Result:
        if len(self._results) > 1:
            raise InputError("This test has several measurements. Assert on the result that measure() returned.")
        result = self._results[0] if self._results else self.measure(None, {})
        if not isinstance(result, Result):
            raise InputError(f"This test has no single result. Assert on the {type(result).__name__} that you got.")
        return result

    def measure(self, target_given: object, given: Mapping[str, Any]) -> Result:
        keywords.check(given, keywords.MEASURE_KEYWORDS, "keyword of measure()")
        name = self._new_name(self._name(given))
        plan, tolerances = self._plan(given), self._tolerances(given)
        target = targets.resolve(target_given, given, self._marker, self._bench)
        case = self._open(name, target, plan, tolerances)
        if case.needs_times():
            case.time(lambda: observe(target.subject(), case.plan))
        case.settle()
        self._results.append(result := case.result())
        return result

    def sweep(self, target_given: object, depths_given: object, new_tokens: object, given: Mapping[str, Any]) -> Curve:
        name = self._new_name(self._name(given))
        tokens = whole_number("new_tokens", new_tokens, least=2, most=MAX_NEW_TOKENS)
        depths = parse_depths(depths_given, tokens)
        plan, tolerances = self._plan(given), self._tolerances(given)
        target = targets.resolve_sweep(target_given, depths, tokens, self._marker, self._bench)
        case = self._open(name, target, plan, tolerances)
        if case.needs_times():
            case.time(
                lambda: observe_sweep(
                    target.name, target.engine(), depths, tokens, case.plan, self._bench.met, make_room=case.make_room
                )
            )
        case.settle()
        self._results.append(curve := Curve(case.measurement, case.result, check_limits=self._settings.check_limits))
        return curve

    def compare(self, sides_given: object, given: Mapping[str, Any]) -> Race:
        keywords.check(given, keywords.MEASURE_KEYWORDS, "keyword of compare()")
        race, plan, tolerances = self._name(given), self._plan(given), self._tolerances(given)
        cases = {}
        for label, target in targets.resolve_sides(sides_given, given, self._marker, self._bench).items():
            name = self._new_name(label if race is None else f"{race}/{label}")
            cases[label] = self._open(name, target, plan, tolerances, Entrant(label, race))
        if all(case.needs_times() for case in cases.values()):
            racing.run(list(cases.values()))
        racing.note_unequal_work(cases)
        for case in cases.values():
            case.settle()
        results = {label: (case.measurement, case.result()) for label, case in cases.items()}
        self._results.append(finished := Race(results, check_limits=self._settings.check_limits))
        return finished

    def _open(
        self,
        name: str | None,
        target: targets.Target,
        plan: Plan,
        tolerances: Mapping[str, float],
        entrant: Entrant | None = None,
    ) -> Case:
        blank = Measurement(
            id=self._test_id,
            name=name,
            kind="sweep" if "depths" in target.declared else "stream",
            declared=target.declared,
            entrant=entrant,
            machine=identify(self._settings.machine),
            environment=packages.digest(packages.installed()),
            driver=nvml.driver_version(),
        )
        self._cases[name] = Case(self._bench, blank, target, plan, tolerances)
        return self._cases[name]

    def _name(self, given: Mapping[str, Any]) -> str | None:
        name = keywords.merge(given, self._marker).get("name")
        if not (name is None or (isinstance(name, str) and name)):
            raise InputError(f"name must be a string with text in it, not {name!r:.60}.")
        return name

    def _new_name(self, name: str | None) -> str | None:
        if name in self._cases and self._cases[name].outcome:
            which = "without a name" if name is None else f"named {name!r}"
            raise InputError(f"This test already has a measurement {which}. Give each its own name=.")
        return name

    def _tolerances(self, given: Mapping[str, Any]) -> dict[str, float]:
        return resolve_tolerances(given.get("tolerance"), self._marker.get("tolerance"), *self._settings.tolerances)

    def _plan(self, given: Mapping[str, Any]) -> Plan:
        merged, settings = keywords.merge(given, self._marker), self._settings
        setup = merged.get("setup")
        if setup is not None and not callable(setup):
            raise InputError(f"setup must be a callable that takes no arguments, not {setup!r:.60}.")
        return Plan(
            deadline=Deadline(settings.timeout_s, disposable_process=not settings.in_process),
            budget_s=DEFAULT_BUDGET_S if settings.budget_s is None else settings.budget_s,
            trials=whole_number("trials", merged["trials"], most=MAX_TRIALS) if "trials" in merged else None,
            warmup=whole_number("warmup", merged["warmup"], least=0, most=MAX_TRIALS) if "warmup" in merged else None,
            setup=setup,
            stages=self.stages,
        )
