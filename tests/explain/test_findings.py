import pytest
from msgspec.structs import replace

from pytest_llmperf.backends.pool import Pool
from pytest_llmperf.explain import findings, speed_limit
from pytest_llmperf.records.measurement import Setup
from pytest_llmperf.records.model_spec import ModelSpec
from pytest_llmperf.records.samples import Health
from pytest_llmperf.records.work import Totals, Work
from support.records import measurement, process

ON_GPU = Setup("engine", {"dtype": "bfloat16", "kv_cache": "dynamic"}, {"cuda:0": 2 * 10**9}, step_bytes=2 * 10**9)
BUSY = Work(decode=Totals(gpu_us=19_000), bandwidth_bytes_per_s=1e12)
SLOW_WHEN_NEW = replace(process(), unseen=process(gap_us=70_000).trials[:2], seen_again=process().trials[:2])


def codes(**fields):
    measured = measurement(**{"setup": ON_GPU, "work": BUSY} | fields)
    return [finding.code for finding in findings.of(measured, speed_limit.of(measured))]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, []),
        ({"setup": replace(ON_GPU, weight_bytes={"cuda:0": 9, "disk": 1})}, ["offloaded"]),
        ({"setup": replace(ON_GPU, weight_bytes={"cpu": 1})}, ["gpu_unused"]),
        ({"setup": replace(ON_GPU, weight_bytes={"cpu": 1}), "declared": {"device": "cpu"}}, []),
        ({"setup": replace(ON_GPU, settings={"kv_cache": "off"})}, ["kv_cache_off"]),
        ({"setup": replace(ON_GPU, settings={"dtype": "float32"})}, ["float32"]),
        ({"setup": replace(ON_GPU, settings={"dtype": "float32"}), "declared": {"options": {"dtype": "float32"}}}, []),
        ({"work": replace(BUSY, attention="math fallback")}, ["math_attention"]),
        ({"processes": (SLOW_WHEN_NEW,)}, ["plans_each_length"]),
        ({"work": replace(BUSY, decode=Totals(gpu_us=3_000))}, ["host_bound"]),
        (
            {
                "setup": replace(ON_GPU, weight_bytes={"cpu": 1}),
                "machine": None,
                "processes": (process(health=Health(threads=64, cores=4)),),
            },
            ["too_many_threads"],
        ),
    ],
)
def test_each_finding_needs_its_evidence(fields, expected):
    assert codes(**fields) == expected


@pytest.mark.parametrize(
    ("gap_us", "gpu_us", "bound"), [(4_000, 3_900, "memory"), (20_000, 19_000, "compute"), (20_000, 4_000, "host")]
)
def test_the_speed_limit(gap_us, gpu_us, bound):
    measured = measurement(
        setup=replace(ON_GPU, kv_bytes=500_000),
        work=replace(BUSY, decode=Totals(gpu_us=gpu_us)),
        processes=(process(gap_us=gap_us, prompt_tokens=1984, batch_size=2),),
    )
    limit = speed_limit.of(measured)
    assert (limit.read_bytes, limit.bound) == (3 * 10**9, bound)
    assert limit.tokens_per_second == pytest.approx(2 / 0.003)
    assert (limit.reached, limit.gpu_busy) == pytest.approx((3_000 / gap_us, gpu_us / gap_us))


@pytest.mark.engine("transformers")
@pytest.mark.parametrize(("name", "mlp_weights"), [("llama-tiny", 3 * 256 * 768), ("moe-tiny", 2 * 3 * 256 * 512)])
def test_a_step_reads_the_active_weights(name, mlp_weights):
    pool = Pool(print)
    setup = pool.engine(pool.load(ModelSpec(f"random:{name}", device="cpu"))).describe()
    attention, head = 2 * 256 * 256 + 2 * 256 * 64, 256 * 2048
    assert setup.step_bytes == pytest.approx(4 * (4 * (attention + mlp_weights) + head), rel=0.01)
    assert setup.kv_bytes == 4 * 4 * 2 * 64


def test_a_limit_that_the_measurement_beats_is_none():
    assert speed_limit.of(measurement(setup=ON_GPU, work=BUSY, processes=(process(gap_us=1_900),))) is None
    assert speed_limit.of(measurement(setup=ON_GPU, work=BUSY, processes=(process(gap_us=2_100),))).reached < 1
