"""Timing as the parent orders it: load, call once, warm up, and take a turn for each `Go`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from dataclasses import replace as replace_field
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from pytest_llmperf.backends.out_of_memory import is_out_of_memory
from pytest_llmperf.backends.pool import Pool
from pytest_llmperf.machine import idling, import_time, memory
from pytest_llmperf.machine.inputs import connections, record
from pytest_llmperf.machine.inputs.watching import Watch
from pytest_llmperf.measure.kinds.stream import StreamKind
from pytest_llmperf.measure.lengths import LengthsMet
from pytest_llmperf.measure.trials import TrialPlan
from pytest_llmperf.plugin.targets import Target
from pytest_llmperf.records.errors import InvalidMeasurementError
from pytest_llmperf.records.load import SentRequest
from pytest_llmperf.records.measurement import Key, Measurement, Problem, Source
from pytest_llmperf.records.samples import Trial
from pytest_llmperf.runner.messages import Go, Job, Loaded, Measured, Question, Ready, Timed, Warm
from pytest_llmperf.runner.settings import Settings

__tracebackhide__ = True

_APART = "The models do not fit in memory together, so they ran one after the other. The intervals allow for that."
_PERCENTILE_TRIALS, _PERCENTILE_S = 1_000, 300


@dataclass
class WorkerState:
    """What the tests of one process share."""

    settings: Settings
    job: Job
    ask: Callable[[Question], Any]
    pool: Pool
    watch: Watch
    test_began: connections.Moment = field(default_factory=lambda: connections.Moment(0, 0.0))
    met: LengthsMet = field(default_factory=LengthsMet)
    timed: set[Key] = field(default_factory=set)
    requests: dict[Key, Sequence[SentRequest]] = field(default_factory=dict)
    """The requests of each run under load. They are too many to send to the parent."""
    timing_over: bool = False
    """Tests now run once more, only to have their work counted."""
    tests_before: int = 0
    imported_before_s: float = 0.0

    def end_test(self) -> None:
        self.tests_before, self.imported_before_s = self.tests_before + 1, import_time.spent_s()

    def import_s(self) -> float | None:
        """Only a worker times its imports."""
        return None if self.settings.in_process else round(import_time.spent_s() - self.imported_before_s, 3)


class _EvictedError(Exception):
    """Loading one side has unloaded another."""


@dataclass(frozen=True)
class Timing:
    """The timing of one call of `measure()`, `sweep()` or `compare()`."""

    state: WorkerState
    plan: TrialPlan
    tolerances: dict[str, float]
    trials: int | None
    named: tuple[str, ...] = ()
    """The metrics that the test itself gates by name."""

    def of(self, sides: Sequence[tuple[Measurement, Target]]) -> list[Measurement]:
        if len(sides) == 1:
            return [self._alone(*sides[0])]
        try:
            return self._in_turns(sides)
        except Exception as error:
            if not (isinstance(error, _EvictedError) or is_out_of_memory(error)):
                raise
        # Every other process goes backwards, so that a drift of the machine favours no side.
        step = 1 if self.state.job.number % 2 else -1
        first, *rest = [
            self._alone(replace(untimed, variant=untimed.variant and replace(untimed.variant, in_turns=False)), target)
            for untimed, target in sides[::step]
        ][::step]
        return [replace(first, notes=(*first.notes, _APART)), *rest]

    def more_trials(self, target: Target, count: int, each_s: float) -> list[Trial]:
        """Extra trials for a percentile, or none if they would take too long. They are not stored."""
        count += -count % max(len(target.prompts), 1)
        budget_s = _PERCENTILE_S if self.state.settings.budget_s is None else self.state.settings.budget_s
        if self.trials or count > _PERCENTILE_TRIALS or count * each_s > budget_s:
            return []
        with closing(target.open(replace_field(self.plan, warmup=0))) as kind:
            kind.begin(count_memory=False)
            kind.warm_up()
            for _ in range(count):
                kind.turn(None)
            return kind.trials

    @contextmanager
    def refusing(self, untimed: Measurement) -> Iterator[None]:
        """Tells the parent of an `InvalidMeasurementError` in the block, so that the verdict is `invalid`."""
        try:
            yield
        except InvalidMeasurementError as error:
            self.state.ask(Measured(replace(untimed, problem=Problem(error.reason, str(error))), self.tolerances))
            raise refusal(Problem(error.reason, str(error))) from None

    def _alone(self, untimed: Measurement, target: Target) -> Measurement:
        """If memory is short, other models make room and it starts again."""
        while True:
            try:
                return self._in_turns([(untimed, target)])[0]
            except Exception as error:
                if not self.state.pool.make_room(error, keep=target.slot):
                    raise

    def _in_turns(self, sides: Sequence[tuple[Measurement, Target]]) -> list[Measurement]:
        all_untimed, targets = [untimed for untimed, _ in sides], [target for _, target in sides]
        with ExitStack() as stack:
            kinds = []
            for untimed, target in sides:
                with self.refusing(untimed):
                    kinds.append(stack.enter_context(closing(target.open(self.plan))))
                _require_loaded(targets[: len(kinds)])
            watch, loaded = self.state.watch, connections.now(self.state.watch)
            threads = [kind.threads for kind in kinds]
            first_call = self.state.ask(Loaded(max(filter(None, threads)) if all(threads) else None))
            self._each(sides, kinds, lambda kind: kind.begin(**asdict(first_call)))
            import_s = self.state.import_s()
            warm_up = self.state.ask(self._ready(sides, kinds))
            self._each(sides, kinds, lambda kind: kind.warm_up(**asdict(warm_up)))
            warm = watch.mark()
            with watch.timing():
                kinds[0].around(lambda: self._take_turns(all_untimed, kinds))
            for kind in kinds:
                kind.end_timing()
            sends = connections.any_since(watch, self.state.test_began)
            connects = sends and connections.any_since(watch, loaded)
            sources = [replace(self._source(kind, warm), connects=connects, sends=sends) for kind in kinds]
            return [self._finish(*each, import_s) for each in zip(all_untimed, targets, kinds, sources, strict=True)]

    def _each(
        self,
        sides: Sequence[tuple[Measurement, Target]],
        kinds: Sequence[StreamKind],
        step: Callable[[StreamKind], None],
    ) -> None:
        for (untimed, _), kind in zip(sides, kinds, strict=True):
            with self.refusing(untimed):
                step(kind)
            _require_loaded([target for _, target in sides])  # A callable may have loaded a model of its own.

    def _ready(self, sides: Sequence[tuple[Measurement, Target]], kinds: Sequence[StreamKind]) -> Ready:
        described = tuple(self._described(*side, kind) for side, kind in zip(sides, kinds, strict=True))
        is_model = all(target.slot and not kind.server for (_, target), kind in zip(sides, kinds, strict=True))
        ready, job = Ready(described, self.tolerances, self.trials, is_model), self.state.job
        if not job.has_siblings:
            return ready
        return replace(
            ready,
            host_bytes=memory.most_held_bytes(),
            growth_bytes=sum(kind.growth_bytes for kind in kinds),
            holds=(*(f"port {port}" for port in idling.ports()), *self.state.watch.shared_files()),
            restless=job.leads and idling.is_restless(),
        )

    def _take_turns(self, all_untimed: Sequence[Measurement], kinds: Sequence[StreamKind]) -> None:
        order = self.state.ask(Warm(None if kinds[1:] else kinds[0].steady_s))
        while isinstance(order, Go):
            kind = kinds[order.place]
            with self.refusing(all_untimed[order.place]):
                trial = kind.turn(order.turn)
            if order.then_rest:
                idling.come_to_rest()
            order = self.state.ask(Timed(kind.process([trial], with_health=order.with_health) if trial else None))

    def _finish(
        self, untimed: Measurement, target: Target, kind: StreamKind, source: Source, import_s: float | None
    ) -> Measurement:
        with self.refusing(untimed):
            measurement = kind.finish(untimed)
        process = replace(measurement.processes[0], import_s=import_s, tests_before=self.state.tests_before)
        if cost := target.slot and target.slot.cost:
            process = replace(process, load_s=round(cost.seconds, 3), load_peak=cost.peak)
        self.state.requests[untimed.key] = kind.requests
        return replace(measurement, source=source, processes=(process,))

    def _described(self, untimed: Measurement, target: Target, kind: StreamKind) -> Measurement:
        is_own_model = target.slot and not (kind.server or self.state.job.has_siblings)
        return replace(untimed, kind=kind.kind, setup=kind.setup, source=self._source(kind) if is_own_model else None)

    def _source(self, kind: StreamKind, timed_since: int | None = None) -> Source:
        server = kind.server.loaded() if kind.server else None
        return record.of(self.state.watch, Path(self.state.settings.baselines), server, timed_since)


def refusal(problem: Problem) -> InvalidMeasurementError:
    return InvalidMeasurementError(problem.reason, f"invalid ({problem.reason}): {problem.message}")


def _require_loaded(targets: Sequence[Target]) -> None:
    if len(targets) > 1 and any(target.slot and target.slot.engine is None for target in targets):
        raise _EvictedError
