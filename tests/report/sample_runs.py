"""Judged runs of seeded, made-up timings, with every kind of outcome that a report has to show."""

import random

from msgspec.structs import replace

from pytest_llmperf.judge.decide import Table, both_sides
from pytest_llmperf.judge.outcomes import judge
from pytest_llmperf.machine.packages import digest
from pytest_llmperf.records.load import SentRequest, process_of
from pytest_llmperf.records.measurement import Level, Problem, Source, Variant
from pytest_llmperf.records.metrics import resolve_tolerances
from pytest_llmperf.records.samples import Memory, Process, Trial
from pytest_llmperf.records.verdicts import Cliff, CurveShape, Figure, MetricVerdict, Ratio
from pytest_llmperf.store.run_file import Run
from support.records import PACKAGES, measurement

BUMPED = {**PACKAGES, "transformers": "4.54.1"}
HOSTILE = [
    "<script>document.title='hacked'</script>",
    "a|b \\| c",
    "::error::boom",
    "x ##[error]boom",
    "one\ntwo\r::error::three",
    "=HYPERLINK(1);=2",
    '``` `x` **b** [l](u) @someone &amp; 100%0A, "q" </details>',
    "caf\u00e9 \udce9 \x1b[31m",
]


def processes(
    count=5, probe_us=5000, first_us=100_000, gap_us=20_000, tokens=48, stall=None, gib=2.0, spread=0.004, **fields
):
    draw = random.Random(f"{count} {first_us} {gap_us}").gauss

    def trial(pace):
        waits = [first_us, *(gap_us * (8 if token == stall else 1) for token in range(2, tokens + 1))]
        return Trial(probe_us=probe_us, waits_us=tuple(round(wait * pace * draw(1, 0.02)) for wait in waits))

    memory = Memory(round(gib * 2**30), "cuda")
    paces = [draw(1, spread) for _ in range(count)]
    return tuple(Process(trials=tuple(trial(pace) for _ in range(8)), memory=memory, **fields) for pace in paces)


def outcome(test_id="test_app.py::test_chat", name=None, *, baseline=True, packages=BUMPED, machine=None, **timings):
    fields = {"name": name, **({"machine": machine} if machine else {})}
    new = measurement(test_id, processes=processes(**{"count": 3, **timings}), environment=digest(packages), **fields)
    old = measurement(test_id, processes=processes(), **fields) if baseline else None
    return judge(new, old, resolve_tolerances(), old_packages=PACKAGES if old else None, new_packages=packages)


def run(*outcomes, finished="2026-03-02T09:30:00+00:00", packages=BUMPED):
    return Run(outcomes, {digest(packages): packages}, "baselines", finished)


def invalid(test_id="test_app.py::test_cached", message="The answer came from a cache."):
    return judge(measurement(test_id, processes=(), problem=Problem("cache_hit", message)), None, resolve_tolerances())


def sweep():
    def speed(depth, cliff=1.0):
        return 1 / (0.03 + depth * 4e-7) / (cliff if depth >= 65_536 else 1)

    depths = range(128, 98_304 + 1, 128)
    curve = CurveShape(
        points=tuple((depth, speed(depth, 1.6), speed(depth)) for depth in depths),
        cliff=Cliff(65_536, 1.6),
        worse=(65_536, 98_304),
        out_of_memory_at=110_000,
    )
    trials = tuple(Trial(depth=depth, waits_us=(9**6, *[round(1e6 / now)] * 3)) for depth, now, _ in curve.points)
    base = outcome("test_depth.py::test_long_context", gap_us=32_000)
    return replace(
        base,
        metrics={"tokens_per_second": base.metrics["tokens_per_second"], "ttft_s": MetricVerdict(value=None)},
        curve=curve,
        reference=replace(base.reference, processes={}, waits_us=()),
        measurement=replace(base.measurement, processes=(Process(trials=trials),)),
    )


def side(label, ratios=None, test_id="test_engines.py::test_race", **timings):
    base = outcome(test_id, label, baseline=False, **timings)
    sure = {metric: Ratio(ratio, (ratio - 0.03, ratio + 0.03)) for metric, ratio in (ratios or {}).items()}
    return replace(base, ratios=sure, measurement=replace(base.measurement, variant=Variant(label)))


def of_every_kind():
    stages = {"retrieve": Figure(0.062, 0.021), "rerank": Figure(0.031, 0.032), "guard": Figure(0.004)}
    cause = "attention: fused kernel -> math fallback (+83 ms of GPU time in prefill)"
    return run(
        outcome("tests/test_chat.py::test_short"),
        replace(outcome("tests/test_rag.py::test_long_prompt", first_us=184_000, gib=3.9), causes=(cause,)),
        replace(outcome("tests/test_rag.py::test_pipeline", first_us=140_000, unit="chunks"), stages=stages),
        outcome("tests/test_chat.py::test_stream", stall=30),
        outcome("tests/test_chat.py::test_batch[8]", gap_us=15_000),
        outcome("tests/test_chat.py::test_noisy", gap_us=21_500, spread=0.08),
        outcome("tests/test_chat.py::test_one_token", tokens=1, baseline=False),
        invalid(),
        sweep(),
        side("eager"),
        side("compiled", {"ttft_s": 1.01, "tokens_per_second": 0.5, "latency_s": 0.55}, gap_us=10_000),
        side("4-bit", {"ttft_s": 1.5, "tokens_per_second": 0.8, "latency_s": 0.87}, first_us=150_000, gap_us=16_000),
    )


def hostile(text):
    """With the text wherever a user's words or a file's can go."""
    return run(
        replace(outcome(text, text, first_us=200_000), causes=(text,), notes=(text,), stages={text: Figure(1.0)}),
        invalid(f"test_app.py::test_x[{text}]", text),
        side(text),
    )


def paired(test_id="tests/test_rag.py::test_answer", first_us=125_000, **timings):
    """Of the user's own change, against a commit."""

    def one(commit, file, **its):
        made = processes(count=3, spread=0.012, **its)
        in_turns = (tuple(replace(trial, turn=turn) for turn, trial in enumerate(each.trials)) for each in made)
        made = tuple(replace(each, trials=trials) for each, trials in zip(made, in_turns, strict=True))
        return measurement(test_id, processes=made, source=Source(files={"app.py": file}, commit=commit * 20))

    sides = Table({}, new=one("5e", "new", first_us=first_us, **timings), old=one("1a", "old"))
    return replace(both_sides(sides, resolve_tolerances(), "git:main", None), changed=())


def on_prompts(slow=range(15, 20)):
    def one(count, slow):
        draw = random.Random(count).gauss

        def trial(place):
            first_us = (40_000 + 9000 * place) * (1.3 if place in slow else 1)
            return Trial(prompt=place, waits_us=tuple(round(wait * draw(1, 0.02)) for wait in (first_us, *[9000] * 4)))

        made = tuple(Process(trials=tuple(trial(turn % 20) for turn in range(60))) for _ in range(count))
        prompts = tuple((number, 10 * number) for number in range(1, 21))
        return measurement("tests/test_rag.py::test_questions", processes=made, prompts=prompts)

    return judge(one(3, slow), one(5, ()), resolve_tolerances())


def under_load(users, slots=4):
    """A server that answers so many `slots` at once, and eight in the baseline."""

    def process(slots, seed):
        draw, crowding = random.Random(f"{users} {seed}").lognormvariate, max(1, users / slots)
        times = [((0.1 + 0.6 * (crowding - 1)) * draw(0, 0.15), 0.5 * draw(0, 0.1)) for _ in range(200)]
        sent = [SentRequest(0, first + rest, first, 32, 31 / rest) for first, rest in times]
        return process_of(sent, sum(each.latency_s for each in sent) / users, slo={"ttft_s": 0.4}, users=users)

    def one(slots, seeds):
        level, made = Level(users=users, curve=""), tuple(process(slots, seed) for seed in seeds)
        return measurement("tests/test_server.py::test_chat", name=str(level), kind="load", level=level, processes=made)

    return judge(one(slots, "abc"), one(8, "defgh"), resolve_tolerances())
