"""Ranking and weighing made-up work."""

import pytest
from msgspec.structs import replace

from pytest_llmperf.judge.outcomes import judge
from pytest_llmperf.records.measurement import Setup
from pytest_llmperf.records.metrics import resolve_tolerances
from pytest_llmperf.records.samples import VARIED_OUTPUT, Health, Memory, Process, Trial
from pytest_llmperf.records.work import UNLISTED, Totals, Work
from support.records import baseline, measurement, process

FUNCTIONS = {
    "model.attention": (900, 60_000, 900, 12_000),
    "model.mlp": (600, 40_000, 600, 8_000),
    UNLISTED: (9, 90, 9, 9),
}


def work(functions=None, **fields):
    functions = {name: row for name, row in (FUNCTIONS | (functions or {})).items() if row}
    totals = [sum(row[column] for row in functions.values()) for column in range(4)]
    return Work(**{"prefill": Totals(*totals[:2]), "decode": Totals(*totals[2:]), "functions": functions, **fields})


def timed(gap_us=20_000, first_us=100_000, probe_us=5000, queued=0.0, **fields):
    waits = (first_us, *[gap_us] * 15)
    trial = Trial(
        probe_us=probe_us, cpu_us=round(sum(waits) * (1 - queued)), queued_us=round(sum(waits) * queued), waits_us=waits
    )
    return Process(trials=(trial,) * 10, health=Health(cores=2, threads=1, other_cores=4 * queued), **fields)


def outcome(run, new_work, old_work=None, *, old=None, old_fields=None, **fields):
    before = baseline(processes=(old or timed(),) * 5, work=old_work or work(), **(old_fields or {}))
    return judge(measurement(processes=(run,) * 3, work=new_work, **fields), before, resolve_tolerances())


def test_a_new_function_comes_before_a_dearer_one_and_a_rename_is_no_cause():
    changed = {
        "masks.build": (20_000, 9_000, 20_000, 9_000),
        "model.mlp": (600, 40_000, 600, 14_000),
        "model.attention": None,
        "kernels.attention": (900, 60_000, 900, 12_500),
    }
    causes = outcome(timed(35_000), work(changed, details={"masks.build": "in torch.vmap"})).causes
    assert causes[0] == "masks.build: 9.00 ms a token, new or negligible before (in torch.vmap)"
    assert "model.mlp: 8.00 ms -> 14.0 ms a token" in causes
    assert not any("attention" in cause for cause in causes)


@pytest.mark.parametrize("more_flops", [0, 3e11])
def test_work_that_one_token_does_is_not_spread_over_the_others(more_flops):
    def counted(attention_us, flops):
        found = work({"model.attention": (900, 60_000, 900, attention_us)}, decoded_tokens=3)
        return replace(found, prefill=replace(found.prefill, flops=3e11), decode=replace(found.decode, flops=flops))

    run = timed()
    stalled = replace(run.trials[0], waits_us=(100_000, 110_000, *[20_000] * 14), cpu_us=490_000)
    old, new = counted(12_000, 501_585_673), counted(42_000, 501_585_673 + more_flops / 3)

    causes = outcome(replace(run, trials=(stalled,) * 10), new, old).causes

    of_the_function = "model.attention: 90.0 ms more before token 2"
    again = "the prompt seems to be computed again before token 2: that token does as much arithmetic as the first"
    in_all = "work before token 2: 300 billion more arithmetic operations"
    assert causes == ((again, of_the_function, in_all) if more_flops else (of_the_function,))
    evenly = outcome(timed(50_000), new, old).causes
    assert evenly[0] == "model.attention: 12.0 ms -> 42.0 ms a token"
    assert ("work a token: 502 million -> 101 billion arithmetic operations" in evenly) == bool(more_flops)


def test_a_plain_call_names_only_what_grew():
    def call(took_us):
        trial = Trial(probe_us=5000, waits_us=(took_us,))
        rows = {"app.answer": (1, 50, 0, 0), "app.fetch": (1, took_us, 0, 0)}
        counted = Work(prefill=Totals(2, took_us + 50), decode=Totals(0, 0), functions=rows, modules={"app": (0,) * 4})
        return {"kind": "call", "processes": (Process(trials=(trial,) * 10),) * 3, "work": counted}

    causes = judge(measurement(**call(40_000)), baseline(**call(20_000)), resolve_tolerances()).causes
    assert causes == ("app.fetch: 20.0 ms -> 40.0 ms a call",)


def test_a_cost_spread_over_many_small_functions_is_named_by_its_module():
    old = work(modules={"model": (1500, 100_000, 1500, 20_000)})
    new = work(modules=old.modules | {"schema.validators": (0, 0, 9000, 10_000)})
    assert outcome(timed(30_000), new, old).causes[0] == "module schema.validators: 10.0 ms a token, new"


def test_a_changed_setting_comes_first_and_the_driver_last():
    setups = [Setup("engine", {"kv_cache": cache, "dtype": "float16"}) for cache in ("dynamic", "off")]
    slower = work({"model.mlp": (600, 40_000, 600, 28_000)})
    causes = outcome(
        timed(40_000), slower, old_fields={"setup": setups[0], "driver": "570"}, setup=setups[1], driver="580"
    ).causes
    assert (causes[0], causes[-1]) == ("KV cache: dynamic -> off", "GPU driver: 570 -> 580")


def test_on_the_gpu_kernels_are_named_and_not_the_hosts_wait_for_them():
    old = work(prefill=Totals(kernels=900, gpu_us=95_000), attention="fused", kernels={"fmha": (22, 30_000, 0, 0)})
    new = work(
        {"model.mlp": (600, 140_000, 600, 8_000)},
        prefill=Totals(kernels=1100, gpu_us=195_000),
        attention="math fallback",
        kernels={"softmax": (22, 130_000, 0, 0)},
    )
    assert outcome(timed(first_us=200_000), new, old).causes == (
        "attention: fused -> math fallback (+100 ms of GPU time in prefill)",
        "GPU kernel softmax: 130 ms in prefill, new",
        "work in prefill: 900 -> 1,100 GPU kernels",
        "GPU kernel fmha is gone: it took 30.0 ms in prefill",
    )


def test_more_memory_is_traced_to_its_allocation():
    old, new = (work(allocations={"linear in model.head": (1, mib * 2**20, 1, 100)}) for mib in (1, 500))
    before, after = (timed(memory=Memory(mib * 2**20, "tensors")) for mib in (1000, 1500))
    assert outcome(after, new, old, old=before).causes == (
        "linear in model.head allocates 1.00 MiB -> 500 MiB in prefill",
    )


@pytest.mark.parametrize("changed", [{"model.mlp": (600, 90_000, 600, 30_000)}, {"masks.build": (40_000, 9_000) * 2}])
def test_on_a_busy_machine_work_settles_nothing_and_only_more_of_it_is_a_cause(changed):
    result = outcome(timed(60_000, 200_000, queued=0.6), work(changed))
    assert (result.verdict, result.reason) == ("inconclusive", "cpu_contended")
    assert bool(result.causes) == ("masks.build" in changed)


def test_more_work_alone_fails_nothing():
    assert outcome(timed(), work({"masks.build": (400_000, 9_000, 400_000, 9_000)})).verdict == "pass"


def test_the_same_work_on_a_slower_host_is_the_machines_doing():
    doubled = work({name: (a, 2 * b, c, 2 * d) for name, (a, b, c, d) in FUNCTIONS.items()})
    result = outcome(timed(40_000, 200_000, probe_us=9000), doubled)
    assert (result.verdict, result.reason, result.causes) == ("inconclusive", "machine_slower", ())
    assert "the machine itself is slower" in result.message
    assert outcome(timed(40_000, 200_000), doubled).verdict == "regressed"


@pytest.mark.parametrize(
    ("old", "new", "note"),
    [("aaa", "bbb", "The output changed too"), ("aaa", VARIED_OUTPUT, "differs between trials"), ("aaa", "aaa", None)],
)
def test_output_drift_is_noted_and_fails_nothing(old, new, note):
    result = outcome(timed(output=new), None, old=timed(output=old))
    assert result.verdict == "pass"
    assert [note in each for each in result.notes] == ([True] if note else [])


def with_penalty(*ratios):
    usual = process(count=9).trials[0]
    unseen = tuple(process(gap_us=round(20_000 * ratio), count=9).trials[0] for ratio in ratios)
    return replace(process(), unseen=unseen, seen_again=(usual,) * len(ratios))


@pytest.mark.parametrize(
    ("old", "run", "verdict"),
    [
        (1, [(3.5, 3.5)], "regressed"),
        (1, [(1.6, 1.6)], "inconclusive"),
        (1, [(1.6, 1.6)] * 2, "regressed"),
        (1, [(2.0, 1.0)], "pass"),
        (3.5, [(3.6, 3.7)], "pass"),
        (3.5, [(1, 1)], "improved"),
    ],
)
def test_the_cost_of_new_lengths_is_gated(old, run, verdict):
    before = baseline(processes=(with_penalty(old, old),) * 5)
    result = judge(measurement(processes=tuple(with_penalty(*each) for each in run)), before, resolve_tolerances())
    assert (result.verdict, result.metrics["tokens_per_second"].verdict) == (verdict, "pass")
    assert result.metrics["unseen_tokens_per_second"].baseline == pytest.approx(50 / old)
