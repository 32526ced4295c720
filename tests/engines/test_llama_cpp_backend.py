import logging
import shutil

import pytest
from engine_cases import ONE_THREAD, PROMPT, TINY, generate, params

from pytest_llmperf.backends import InputError, InvalidMeasurementError, ModelSpec, Request, random_models

pytestmark = pytest.mark.engine("llama-cpp")
on_each_device = pytest.mark.parametrize("case", params("llama-cpp"), indirect=True)
on_cpu = pytest.mark.parametrize("case", params("llama-cpp", device="cpu"), indirect=True)
on_gpu = pytest.mark.parametrize("case", params("llama-cpp", device="cuda"), indirect=True)


@pytest.fixture
def gguf_path():
    return random_models.checkpoint(TINY, "gguf", print) / "model.gguf"


@pytest.fixture
def cpu_build():
    import llama_cpp

    if llama_cpp.llama_supports_gpu_offload():
        pytest.skip("needs a build of llama-cpp-python without GPU support")


@on_each_device
def test_reused_prefix_is_invalid(case, pool):
    engine = pool.engine(pool.load(case.spec()))
    generate(engine)
    with pytest.raises(InvalidMeasurementError, match="of the 40 prompt tokens") as raised:
        engine.generate(Request([PROMPT], 2, {}), print)
    assert raised.value.reason == "cache_hit"


@on_cpu
def test_prompt_that_ends_in_a_batch_of_one_is_no_cache_hit(case, pool):
    engine = pool.engine(pool.load(case.spec(options={"n_batch": 32})))
    assert len(generate(engine, PROMPT[:33])) == 6


@on_cpu
def test_options_reach_the_engine(case, pool):
    options = {"flash_attn": True, "n_threads": 3, "type_k": 8, "n_ctx": 700}
    engine = pool.engine(pool.load(case.spec(options=options)))
    settings = engine.describe().settings
    assert (settings["attention"], settings["threads"], settings["kv_cache"]) == ("flash", "3", "q8_0/f16 on cpu")
    assert (settings["quantization"], engine.context) == ("Q4_0", 700)


@on_cpu
def test_misspelt_keywords_are_refused(case, pool):
    with pytest.raises(InputError, match="Did you mean 'n_gpu_layers'"):
        pool.load(case.spec(options={"gpu_layers": -1}))
    with pytest.raises(InputError, match="Did you mean 'repeat_penalty'"):
        generate(pool.engine(pool.load(case.spec())), repetition_penalty=1.1)


@on_cpu
def test_context_grows_with_the_workload_and_so_does_memory(case, pool):
    short, long = (pool.engine(pool.load(case.spec(), needed)) for needed in (100, 5000))
    assert (short.context, long.context) == (4096, 8192)
    assert long.peak_memory(print).peak_bytes > short.peak_memory(print).peak_bytes


@on_cpu
def test_mixture_of_experts_runs(case, pool):
    assert len(generate(pool.engine(pool.load(case.spec("random:moe-tiny"))))) == 6


@on_cpu
def test_warning_of_the_load_is_kept_and_the_users_callback_too(case, pool, capfd, caplog):
    import llama_cpp

    engine = pool.engine(pool.load(case.spec(context=9000)))
    assert any("n_ctx_train" in warning for warning in engine.describe().warnings)
    capfd.readouterr()
    with caplog.at_level(logging.DEBUG, "llama-cpp-python"):
        llama_cpp.llama_perf_context_print(engine.model.ctx)
    assert "eval time" in capfd.readouterr().err


@on_cpu
def test_broken_file_gives_the_engines_reason(case, pool, gguf_path, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(gguf_path.read_bytes()[:200_000])
    with pytest.raises(InputError, match=r"cannot load .*cut\.gguf .*corrupted or incomplete"):
        pool.load(case.spec(tmp_path / "cut.gguf"))


def test_gguf_chooses_this_backend(pool, said, gguf_path):
    slot = pool.load(ModelSpec(str(gguf_path), device="cpu", options=ONE_THREAD))
    assert pool.engine(slot).describe().backend == "llama-cpp"
    assert said[0].endswith("with llama-cpp, since it is a GGUF file")
    assert " on cpu in " in said[1]


def test_file_picks_from_a_repository_in_the_hubs_cache(pool, gguf_path, tmp_path):
    repository, commit = tmp_path / "models--someone--tiny-GGUF", "a" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    for name in ("tiny.Q4_0.gguf", "tiny.Q8_0.gguf"):
        shutil.copy(gguf_path, repository / "snapshots" / commit / name)
    options = {"cache_dir": str(tmp_path), "local_files_only": True, **ONE_THREAD}
    slot = pool.load(ModelSpec("someone/tiny-GGUF", device="cpu", file="*q4_0*", options=options))
    assert pool.engine(slot).model.model_path.endswith("tiny.Q4_0.gguf")


@on_each_device
def test_wrapped_model_has_the_memory_of_a_loaded_one_and_keeps_its_seed(case, pool):
    loaded = pool.engine(pool.load(case.spec(options={"seed": 77})))
    wrapped = pool.engine(pool.wrap(loaded.model, None))
    assert wrapped.peak_memory(print).peak_bytes == pytest.approx(loaded.peak_memory(print).peak_bytes, rel=0.02)
    generate(wrapped, temperature=1.0)
    assert loaded.model._seed == 77


@pytest.mark.usefixtures("cpu_build")
def test_cpu_build_asked_for_gpu_layers_is_invalid(pool, gguf_path):
    import llama_cpp

    slot = pool.load(ModelSpec(TINY, "llama-cpp", options={"n_gpu_layers": -1}))
    with pytest.raises(InvalidMeasurementError, match="GGML_CUDA=on") as raised:
        pool.engine(slot)
    assert raised.value.reason == "cpu_fallback"
    with pytest.raises(InvalidMeasurementError, match="GGML_CUDA=on"):
        pool.engine(pool.wrap(llama_cpp.Llama(str(gguf_path), n_gpu_layers=10, verbose=False), None))


@on_gpu
def test_some_layers_on_the_gpu_give_a_share(case, pool):
    engine = pool.engine(pool.load(case.spec(options={"n_gpu_layers": 3})))
    setup = engine.describe()
    assert 0.3 < setup.gpu_share < 0.7
    assert setup.settings["gpu_layers"] == "3 of 5"
    assert pool.engine(pool.wrap(engine.model, None)).describe().gpu_share == pytest.approx(0.6, abs=0.01)


@on_gpu
def test_no_layer_on_the_gpu_is_invalid(case, pool):
    with pytest.raises(InvalidMeasurementError, match="none of the weights"):
        pool.engine(pool.load(case.spec(options={"n_gpu_layers": 0})))


@on_gpu
def test_failed_allocation_evicts_before_it_gives_up(case, pool):
    small = pool.load(case.spec())
    with pytest.raises(MemoryError, match="Lower context="):
        pool.load(case.spec("random:llama-1b", context=2**24))  # A KV cache of 352 GiB.
    assert small.engine is None
    assert len(generate(pool.engine(small))) == 6
