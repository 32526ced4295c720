"""One pass over depths of context, growing one cache from each to the next."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from msgspec.structs import replace

from pytest_llmperf.backends.out_of_memory import is_out_of_memory
from pytest_llmperf.backends.protocol import Engine, Request
from pytest_llmperf.measure.kinds.stream import StreamKind
from pytest_llmperf.measure.lengths import LengthsMet
from pytest_llmperf.measure.model_subject import ModelSubject
from pytest_llmperf.measure.trials import TrialPlan, pairs_at_new_lengths
from pytest_llmperf.records.measurement import Kind, Measurement
from pytest_llmperf.records.samples import Trial
from pytest_llmperf.records.workload import Workload

__tracebackhide__ = True

_WARMUP_TOKENS = 8
# The warm-up and the pairs at unseen lengths need about this many lengths, which should lie in no window.
_WARMUP_ROOM = 48
_LONGEST_WARMUP_PROMPT = 1024
_NO_REUSE = (
    "The engine could not grow its cache, so each depth was computed from the start. The speeds are still valid."
)


def at_depth(depth: int, new_tokens: int, *, warm: bool = False) -> Workload:
    """A generation needs a token to start from, so depth 0 is measured from one."""
    cached = max(depth - 1, 0) if warm else 0
    return Workload.from_keywords({"prompt_tokens": max(depth, 1), "new_tokens": new_tokens, "cached_tokens": cached})


class SweepKind(StreamKind):
    """Each turn is the next depth. A lack of memory ends the pass, unless `make_room` finds more."""

    def __init__(
        self,
        name: str,
        engine: Engine,
        depths: Sequence[int],
        new_tokens: int,
        plan: TrialPlan,
        met: LengthsMet,
        make_room: Callable[[Exception], bool],
    ) -> None:
        self._windows = _Windows(name, engine, at_depth(depths[-1], new_tokens))
        short = at_depth(_warmup_prompt(depths, new_tokens), min(new_tokens, _WARMUP_TOKENS))
        super().__init__(ModelSubject(name, engine, short, met), plan)
        self._engine, self._depths, self._new_tokens, self._met = engine, depths, new_tokens, met
        self._make_room = make_room
        setup = engine.describe()
        self._on_gpu = bool(setup.gpu_share)
        # Twice, since a cache that grows is copied.
        self.growth_bytes = 2 * (setup.kv_bytes or 0) * (depths[-1] + new_tokens)

    @property
    def kind(self) -> Kind:
        return "sweep"

    def warm_up(self, *, until_steady: bool = True, steady_s: float | None = None) -> None:
        super().warm_up(until_steady=until_steady, steady_s=steady_s)
        self._at_lengths = (
            pairs_at_new_lengths(self._subject, self._plan) if self._on_gpu and self._at_new_lengths else ((), ())
        )

    def around(self, take_turns: Callable[[], None]) -> None:
        # A GPU keeps count of its peak anyway. On a CPU, counting would take a second pass.
        self._memory = self._engine.peak_memory(take_turns) if self._on_gpu and self._count_memory else None
        if not self.trials:
            take_turns()

    def turn(self, number: int | None) -> Trial | None:
        while len(self.trials) < len(self._depths):
            depth = self._depths[len(self.trials)]
            self._windows.length = length = max(depth, 1)
            try:
                trial = self._timed(self._windows, number)
            except Exception as error:
                if not self._make_room(error):
                    if self.trials and is_out_of_memory(error):
                        return None
                    raise
                self._windows.forget()
            else:
                self.trials.append(replace(trial, depth=depth, met_before=self._met.count(1, length, self._new_tokens)))
                self._met.note(1, length, self._new_tokens)
                return self.trials[-1]
        return None

    def finish(self, untimed: Measurement) -> Measurement:
        process = replace(
            self._process,
            prompt_tokens=self.trials[-1].depth,
            cached_tokens=None,
            out_of_memory_at=next(iter(self._depths[len(self.trials) :]), None),
            memory=self._memory,
            unseen=self._at_lengths[0],
            seen_again=self._at_lengths[1],
        )
        notes = (_NO_REUSE,) if self._windows.started_over else ()
        timed = replace(untimed, setup=self._engine.describe(), notes=notes, processes=(process,))
        return replace(timed, answers=self._answers())

    def close(self) -> None:
        self._windows.close()


class _Windows(ModelSubject):
    """Generates from the first `length` tokens of one long sequence, which takes in whatever is generated."""

    def __init__(self, name: str, engine: Engine, deepest: Workload) -> None:
        super().__init__(name, engine, deepest)
        assert self._ids is not None
        self.length = 1
        self.started_over = False
        self._sequence = self._ids[0]
        self._in_cache = 0

    def prepare(self) -> None:
        if not self._in_cache:
            self._engine.reset()

    def generate(self) -> Sequence[float]:
        times = super().generate()
        self.started_over |= self.cached_tokens == 0 and min(self._in_cache, self.length) > _WARMUP_ROOM
        generated = [step[0] for step in self._steps if step]
        self._sequence[self.length : self.length + len(generated)] = generated
        self._in_cache = self.length + max(len(generated) - 1, 0)  # The last token is never fed back.
        return times

    def output(self) -> None:
        """Each depth gives another output, so there is nothing to compare."""

    def forget(self) -> None:
        self._in_cache = 0
        self._engine.reset()

    def request(self, new_tokens: int | None = None) -> Request:
        return Request(
            [self._sequence[: self.length]],
            new_tokens or self._workload.new_tokens,
            {},
            min(self._in_cache, self.length - 1),
        )


def _warmup_prompt(depths: Sequence[int], new_tokens: int) -> int:
    """A short prompt length outside the timed ones, since a kernel that plans for each length is faster on a repeat."""
    spans = [(0, 0), *((depth, depth + new_tokens) for depth in depths)]
    gaps = (end for (_, end), (start, _) in pairwise(spans) if start - end >= _WARMUP_ROOM + _WARMUP_TOKENS)
    after = next(gaps, _LONGEST_WARMUP_PROMPT)
    return after + _WARMUP_ROOM if after < _LONGEST_WARMUP_PROMPT else min(depths[-1], _WARMUP_ROOM)
