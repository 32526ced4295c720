"""One generation or call, repeated: first call, warm-up, a timed trial in each turn, then the count of memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from statistics import median_low

from msgspec.structs import replace

from pytest_llmperf.backends.protocol import Server
from pytest_llmperf.backends.pytorch import devices
from pytest_llmperf.machine import idling, probe, process_trees
from pytest_llmperf.machine.energy import EnergyMeter
from pytest_llmperf.machine.health import HealthWatch
from pytest_llmperf.measure import kept_memory
from pytest_llmperf.measure.answers.notebook import Notebook
from pytest_llmperf.measure.subject import Subject
from pytest_llmperf.measure.trials import TrialPlan, pairs_at_new_lengths, run_trial
from pytest_llmperf.measure.warm_up import is_warm_already, warm_up
from pytest_llmperf.records.answers import Answers
from pytest_llmperf.records.load import SentRequest
from pytest_llmperf.records.measurement import Kind, Measurement, Setup
from pytest_llmperf.records.privacy import digest
from pytest_llmperf.records.samples import COUNTING, VARIED_OUTPUT, Memory, Process, Trial

__tracebackhide__ = True

_RECENT = 15

Repeats = tuple[Subject, Trial, Sequence[Trial]]
"""A first call, and later ones that did the same work. Only those show whether a cache answers."""


class StreamKind:
    """The other kinds build on it. The caller decides when turns are taken, and how many."""

    growth_bytes = 0
    """What the trials will add to the memory that the first call took."""

    def __init__(self, subject: Subject, plan: TrialPlan) -> None:
        self.trials: list[Trial] = []
        self.requests: list[SentRequest] = []
        """Under load, the requests."""
        self._subject = subject
        self._plan = plan
        self._outputs: defaultdict[int | None, set[str | None]] = defaultdict(set)
        self._editions: list[int] = []
        self._notebook = Notebook(plan)

    def begin(self, *, count_memory: bool = True, at_new_lengths: bool = True, predict: bool = True) -> None:
        """The first call."""
        self._count_memory, self._at_new_lengths, self._predicts = count_memory, at_new_lengths, predict
        subject, self._began_s = self._subject, probe.now()
        self._where = where = (subject.describe() or Setup("")).server
        # A server's caches grow with each request, so its memory is counted over a fixed number of them.
        self._memory = subject.peak_memory(self._begin) if where == "started" else None
        if self._memory is None:
            self._begin()
        self.setup = subject.describe()

    def warm_up(self, *, until_steady: bool = True, steady_s: float | None = None) -> None:
        subject, self.steady_s = self._subject, steady_s
        self._warmups = self._warm() if until_steady or self._plan.warmup else 0
        self.setup = setup = subject.describe()
        on_gpu = bool(setup.gpu_share if setup else devices.cuda_in_use())
        self._watch = HealthWatch(threads=setup.threads if setup else None, on_gpu=on_gpu)
        self._meter = EnergyMeter(on_gpu=on_gpu) if on_gpu or self._where == "started" else None
        self._held_bytes = self._held()
        self._server_ids = [each.pid for each in self.server.processes()] if self.server else []
        if subject.server:
            subject.server.begin_report()

    @property
    def server(self) -> Server | None:
        return self._subject.server

    @property
    def threads(self) -> int | None:
        """How many cores a call keeps busy. `None` for a server, and for what is not known to run on a GPU."""
        setup = None if self.server else self._subject.describe()
        if self.server or not (setup or devices.cuda_in_use()):
            return None
        return 1 if setup is None or setup.gpu_share == 1 else setup.threads

    @property
    def kind(self) -> Kind:
        """A callable's kind is known only once it has run."""
        return self._subject.kind

    def around(self, take_turns: Callable[[], None]) -> None:
        take_turns()

    def turn(self, number: int | None) -> Trial | None:
        """`None` if there is no further trial to take."""
        self.trials.append(self._timed(self._subject, number))
        return self.trials[-1]

    def process(self, trials: Sequence[Trial], *, with_health: bool = True) -> Process:
        return Process(
            prompt_tokens=self._subject.prompt_tokens,
            cached_tokens=self._subject.cached_tokens,
            batch_size=self._subject.batch_size,
            unit=self._subject.unit,
            items=self._subject.items,
            audio_s=self._subject.audio_s,
            counting=COUNTING,
            counted_so_since=median_low(self._editions[-_RECENT:]),
            first_call_s=self._first_call.seconds,
            warmups=self._warmups,
            health=self._watch.finish() if with_health else None,
            output=self._output(),
            trials=tuple(trials),
        )

    def end_timing(self) -> None:
        """Call it before any side starts untimed work, which must not count towards the machine's health."""
        process = self.process(self.trials)
        self._process = replace(process, signs=process.signs | (self.server.end_report() if self.server else {}))
        self._grown_bytes = self._held() - self._held_bytes

    def finish(self, untimed: Measurement) -> Measurement:
        """`untimed` with this process in it."""
        subject, plan = self._subject, self._plan
        notes: tuple[str, ...] = ()
        for each, first_call, repeats in self._repeats():
            each.require_real_work(first_call, repeats)
            notes = notes or each.notes(first_call, repeats)
        kept: tuple[int | None, int] = None, 0
        if self._count_memory and self._where in (None, "started"):
            kept = self._kept()
        unseen, seen_again = pairs_at_new_lengths(subject, plan) if self._at_new_lengths else ((), ())
        memory = self._peak_memory() if self._count_memory else None
        process = replace(
            self._process, unseen=unseen, seen_again=seen_again, memory=memory, kept_bytes=kept[0], kept_calls=kept[1]
        )
        if self.server and self._where == "started":
            process = replace(process, idle_cores=idling.idle_cores(self.server.processes()))
        timed = replace(untimed, kind=self.kind, setup=subject.describe(), notes=notes, processes=(process,))
        return replace(timed, answers=self._answers())

    def close(self) -> None:
        self._subject.close()

    def _answers(self) -> Answers | None:
        """Runs last, since other shapes can make an engine plan or compile again."""
        return self._notebook.finish(self._subject, asks=self._predicts, varies=self._output() == VARIED_OUTPUT)

    def _begin(self) -> None:
        self._first_call = self._call_once()

    def _call_once(self) -> Trial:
        return run_trial(self._subject, self._plan)

    def _repeats(self) -> Iterator[Repeats]:
        yield self._subject, self._first_call, self.trials

    def _kept(self) -> tuple[int, int]:
        if not kept_memory.is_notable(self._grown_bytes, len(self.requests or self.trials)):
            return 0, 0
        # A server's cache of prompts can take far longer to fill than we can watch.
        with self.server.sparing_its_cache(self._call_once) if self.server else nullcontext():
            return kept_memory.bytes_a_call(self._call_once, self._held)

    def _held(self) -> int:
        if self.server and self._where == "started":
            return process_trees.resident_bytes(self.server.processes())
        return kept_memory.held_bytes()

    def _peak_memory(self) -> Memory | None:
        return self._memory if self.server else self._subject.peak_memory(self._call_once)

    def _warm(self) -> int:
        least_tokens, count = self._subject.warmup_tokens, self._plan.warmup
        if count is None and is_warm_already(self._first_call, self.steady_s, least_tokens):
            return 0
        return warm_up(self._warm_once, count=count, least_tokens=least_tokens, steady_s=self.steady_s)

    def _warm_once(self) -> Trial:
        trial = self._call_once()
        self.steady_s = trial.seconds
        return trial

    def _output(self) -> str | None:
        if any(len(outputs) > 1 for outputs in self._outputs.values()):
            return VARIED_OUTPUT
        each = [output for outputs in self._outputs.values() for output in outputs]
        if not each or None in each:
            return None
        return each[0] if len(each) == 1 else digest(each).removeprefix("sha256:")

    def _timed(
        self, subject: Subject, turn: int | None, place: int | None = None, plan: TrialPlan | None = None
    ) -> Trial:
        """One timed trial of the warmed-up subject, or of other work on its engine, such as the prompt at `place`."""
        start_us = round(1e6 * (probe.now() - self._began_s))
        trial = run_trial(
            subject, plan or self._plan, self._server_ids, partial(self._notebook.note, place), self._meter
        )
        self._outputs[place].add(subject.output())
        self._editions.append(subject.seen.counted_so_since)
        self._watch.sample()
        return replace(trial, start_us=start_us, turn=turn, prompt=place)
