"""One run of requests that overlap, after a few that come alone."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from typing import TypeVar

from msgspec.structs import replace

from pytest_llmperf.backends.pytorch import devices
from pytest_llmperf.measure import event_loop
from pytest_llmperf.measure.callable_subject import CallableSubject
from pytest_llmperf.measure.kinds.stream import Repeats, StreamKind
from pytest_llmperf.measure.load import arrivals, chats, senders
from pytest_llmperf.measure.load.log import RequestLog
from pytest_llmperf.measure.load.plan import ALONE, LoadPlan
from pytest_llmperf.measure.load.usage import Usage
from pytest_llmperf.measure.model_subject import ModelSubject
from pytest_llmperf.measure.subject import Subject
from pytest_llmperf.measure.trials import TrialPlan, run_trial
from pytest_llmperf.records import load
from pytest_llmperf.records.errors import InputError, InvalidMeasurementError, LlmperfError
from pytest_llmperf.records.measurement import Kind
from pytest_llmperf.records.samples import Memory, Process, Trial
from pytest_llmperf.records.units import some

__tracebackhide__ = True

_T = TypeVar("_T")


class LoadKind(StreamKind):
    def __init__(
        self,
        subjects: Sequence[Subject],
        longest: int,
        plan: TrialPlan,
        load_plan: LoadPlan,
        *,
        is_conversation: bool = False,
    ) -> None:
        super().__init__(subjects[longest], plan)
        self._subjects, self._load, self._is_conversation = subjects, load_plan, is_conversation
        self._scripts = [getattr(each, "script", [None]) for each in subjects]
        self._parts = sum(map(len, self._scripts))
        self._alone: list[Trial] = []
        if not (self.server or isinstance(self._subject, CallableSubject)):
            raise InputError(
                "under_load() takes a server or a callable. A model in this process answers one request at a time: "
                "start a server for it with llmperf_models.serve(), or give measure() a batch_size."
            )
        if self._subject.batch_size > 1 or self._subject.items:
            raise InputError("Under load each request counts as one. Leave out batch_size= and items=.")

    @property
    def kind(self) -> Kind:
        return "load"

    def turn(self, number: int | None) -> Trial | None:
        """The whole run is one turn."""
        if self.trials:
            return None
        if self._plan.setup:
            self._plan.setup()
        usage = Usage(self.server.processes() if self.server else [], self._meter, on_gpu=bool(devices.cuda_in_use()))
        log = RequestLog(usage.stop)
        alone_s = min(trial.seconds for trial in self._alone)
        seconds = self._through(log, lambda send: arrivals.run(send, self._load, len(self._subjects), alone_s))
        self.requests = log.requests
        self._require_valid(log)
        run = load.process_of(
            self.requests, seconds, slo=self._load.slo, users=self._load.level.users, prompts=self._parts
        )
        if self._is_conversation:
            run = replace(run, exchanges=load.exchanges_of(self.requests, self._parts))
        self.trials = usage.charged_to(run.trials)
        streaming_s = sum(each.latency_s - each.ttft_s for each in self.requests if each.ttft_s is not None)
        signs = {
            "alone_s": min(trial.waits_us[0] for trial in self._alone) / 1e6,
            "longest_silence_s": log.longest_silence_s(),
            "streams_at_once": streaming_s / max(seconds, 1e-6),
        }
        self._whole = replace(run, health=usage.health, signs={name: round(each, 4) for name, each in signs.items()})
        self._editions.append(self._subject.seen.counted_so_since)
        return self.trials[-1]

    def process(self, trials: Sequence[Trial], *, with_health: bool = True) -> Process:
        whole, process = self._whole, super().process(self.trials, with_health=False)
        return replace(
            process, under_load=whole.under_load, exchanges=whole.exchanges, health=whole.health, signs=whole.signs
        )

    def _begin(self) -> None:
        """A server that we started also gets one request from each user, since that is when its memory is counted."""
        self._first_call = self._call_once()
        self._alone.append(self._first_call)
        if self._subject.kind == "call" and (unknown := sorted(self._load.slo.keys() - {"latency_s"})):
            raise InputError(
                f"{self._subject.name} returns a finished value, so it has no {unknown[0]}. Use latency_s in slo=."
            )
        if self._where == "started":
            self._through(RequestLog(), lambda send: arrivals.wave(send, self._load.level.users or 1))

    def _warm(self) -> int:
        count = ALONE - 1 if self._plan.warmup is None else self._plan.warmup
        for _ in range(count):
            with suppress(Exception):  # The run will show how often that happens.
                self._alone.append(run_trial(self._subject, self._plan))
        return count

    def _call_once(self) -> Trial:
        """What fails now and then is to be counted, so only what keeps failing is an error."""
        for _ in range(ALONE):
            try:
                return super()._call_once()
            except Exception as error:
                is_hopeless = getattr(error, "reason", None) in ("server_died", "server_timeout")
                if is_hopeless or (isinstance(error, LlmperfError) and not isinstance(error, InvalidMeasurementError)):
                    raise
        return super()._call_once()

    def _repeats(self) -> Iterator[Repeats]:
        """A slice of the run stands for all prompts, and has no pace."""
        yield self._subject, self._first_call, self._alone[1:] or self.trials

    def _peak_memory(self) -> Memory | None:
        """Only a started server's memory is reported, since that of one call says nothing about many at once."""
        return self._memory

    def _through(self, log: RequestLog, work: Callable[[arrivals.Send], Awaitable[_T]]) -> _T:
        timeout_s = self._plan.deadline.seconds
        sender: AbstractAsyncContextManager[chats.Ask]
        if self.server:
            models = [each for each in self._subjects if isinstance(each, ModelSubject)]
            sender = senders.to_server(self.server, models, timeout_s, log)
        else:
            assert isinstance(self._subject, CallableSubject)
            subjects = [each for each in self._subjects if isinstance(each, CallableSubject)]
            sender = senders.to_callable(subjects, self._subject, timeout_s, log)

        async def run() -> _T:
            async with sender as ask:
                return await work(chats.sending(ask, self._scripts))

        return event_loop.run(run())

    def _require_valid(self, log: RequestLog) -> None:
        if self.server:
            self.server.require_alive()
        if all(each.error for each in self.requests):
            reasons = some(sorted({str(each.error) for each in self.requests}))
            raise InvalidMeasurementError(
                "no_output", f"Every request failed under this load ({reasons}). Lower users= or rate=."
            )
        if log.is_client_bound:
            raise InvalidMeasurementError(
                "client_bound",
                "The load generator kept a whole core busy, so the times would show its speed and not the target's. "
                "Lower users= or rate=.",
            )
