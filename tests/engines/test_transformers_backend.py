import json
import shutil

import pytest
from engine_cases import PROMPT, TINY, generate, generate_batch

from pytest_llmperf.backends import InputError, InvalidMeasurementError, ModelSpec, Request, random_models
from pytest_llmperf.backends.pytorch import devices
from pytest_llmperf.backends.random_models.shapes import SHAPES, shards
from pytest_llmperf.measure.model_subject import ModelSubject
from pytest_llmperf.records.workload import Workload
from support.timing import timed

pytestmark = pytest.mark.engine("transformers")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(random_models.checkpoint(TINY, "dense", print), tmp_path / "model")


def load(pool, model=TINY, **options):
    return pool.engine(pool.load(ModelSpec(str(model), "transformers", "cpu", options=options)))


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def test_padding_does_not_change_a_row(pool):
    engine, rows = load(pool), [PROMPT, PROMPT[5:14]]
    assert generate_batch(engine, rows) == [generate(engine, row) for row in rows]


def resume(engine, rows, cached_tokens):
    return engine.generate(Request(rows, 1, {}, cached_tokens), print).cached_tokens


def test_cached_prefix_does_not_change_a_padded_row(pool):
    engine, rows, logits = load(pool, dtype="float32"), [PROMPT, PROMPT[5:35]], []
    engine.model.lm_head.register_forward_hook(lambda _layer, _input, output: logits.append(output[:, -1]))
    resume(engine, rows, None)
    resume(engine, [row[:18] for row in rows], 0)
    assert resume(engine, rows, 18) == 18
    assert logits[2].allclose(logits[0], atol=1e-4)


def test_padded_batch_on_mamba_is_computed_whole(pool):
    from transformers import MambaConfig, MambaForCausalLM

    model = MambaForCausalLM(MambaConfig(vocab_size=2048, hidden_size=16, num_hidden_layers=1))
    engine, rows = pool.engine(pool.wrap(model, None)), [PROMPT, PROMPT[5:35]]
    resume(engine, [row[:18] for row in rows], 0)
    assert resume(engine, rows, 18) == 0


def test_cache_with_the_transposed_keys_of_an_old_bloom_is_not_reused(pool):
    import torch

    engine = load(pool)
    engine._cache = ((torch.zeros(4, 8, 30), torch.zeros(4, 30, 8)),)
    assert resume(engine, [PROMPT], 30) == 0


def test_checkpoints_sampling_and_length_are_overridden(pool, folder):
    greedy = generate(load(pool))
    edit(folder / "generation_config.json", do_sample=True, temperature=5.0, max_new_tokens=2)
    assert generate(load(pool, folder)) == greedy


def test_checkpoint_that_stops_early_is_invalid(pool, folder):
    edit(folder / "generation_config.json", max_time=1e-9)
    subject = ModelSubject("it", load(pool, folder), Workload.from_keywords({"prompt_tokens": 8, "new_tokens": 5}))
    with pytest.raises(InvalidMeasurementError, match="max_time") as raised:
        subject.generate()
    assert raised.value.reason == "short_output"


def test_cache_that_the_checkpoint_turns_off_is_reported(pool, folder):
    edit(folder / "generation_config.json", use_cache=False)
    assert load(pool, folder).describe().settings["kv_cache"] == "off"


@pytest.mark.parametrize("spelling", ["dtype", "torch_dtype"])
def test_options_reach_the_engine(pool, spelling):
    settings = load(pool, attn_implementation="eager", **{spelling: "bfloat16"}).describe().settings
    assert (settings["attention"], settings["dtype"]) == ("eager", "bfloat16")


def test_remote_code_is_not_trusted(pool, folder):
    (folder / "custom.py").write_text("raise SystemExit('the code of the checkpoint ran')")
    edit(folder / "config.json", model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    with pytest.raises(ValueError, match="trust_remote_code"):
        load(pool, folder)


def test_chat_needs_a_template(pool, folder):
    edit(folder / "tokenizer_config.json", chat_template=None)
    with pytest.raises(InputError, match="no chat template"):
        load(pool, folder).tokenize([{"role": "user", "content": "Hi"}])


def test_warning_of_the_load_is_kept_without_its_path(pool, folder):
    edit(folder / "config.json", num_hidden_layers=1)
    warnings = load(pool, folder).describe().warnings
    assert warnings
    assert not any(folder.parent.name in warning for warning in warnings)


def test_wrap_takes_the_users_model_and_tokenizer(pool, folder):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    settings = model.generation_config.to_dict()
    engine = pool.engine(pool.wrap(model, transformers.AutoTokenizer.from_pretrained(folder)))
    assert generate(engine, engine.tokenize("Hello")) == generate(load(pool), load(pool).tokenize("Hello"))
    assert model.generation_config.to_dict() == settings
    with pytest.raises(InputError, match="Text needs a tokenizer"):
        pool.engine(pool.wrap(model, None)).tokenize("Hello")
    with pytest.raises(InputError, match=r"one of the backends, not a \w*Tokenizer"):
        pool.wrap(engine.tokenizer, None)


def test_mixture_of_experts_loads_every_weight(pool):
    engine = load(pool, "random:moe-tiny")
    assert (engine.model.config.model_type, engine.describe().warnings) == ("mixtral", ())
    assert len(generate(engine)) == 6


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("llama-tiny", 4_065_536), ("moe-tiny", 8_001_792), ("llama-1b", 1_100_048_384), ("llama-7b", 6_738_415_616)],
)
def test_random_shape_is_what_transformers_builds(name, parameters):
    import torch
    import transformers

    from pytest_llmperf.backends.random_models.folder import model_config

    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**model_config(SHAPES[name]))
        built = transformers.AutoModelForCausalLM.from_config(config)
    written = sum(torch.Size(weight.size).numel() for shard in shards(SHAPES[name]) for weight in shard)
    assert built.num_parameters() == written == parameters


def test_weights_on_disk_are_reported(pool, tmp_path):
    places = {"model": "cpu", "lm_head": "disk"}
    engine = load(pool, device_map=places, offload_folder=str(tmp_path))
    assert engine.describe().weight_bytes["disk"] == 2048 * 256 * 4


@pytest.mark.gpu
def test_weights_offloaded_to_the_cpu_give_a_share(pool):
    spec = ModelSpec(TINY, "transformers", "cuda", options={"device_map": {"model": 0, "lm_head": "cpu"}})
    engine = pool.engine(pool.load(spec))
    assert engine.describe().gpu_share == pytest.approx(0.87, abs=0.01)
    assert len(generate(engine)) == 6


@pytest.mark.gpu
def test_full_gpu_evicts_and_reloads(pool):
    import torch

    # Earlier tests can leave garbage, and room inside blocks that torch keeps. Either could hold the second model.
    devices.release()
    first = pool.load(ModelSpec("random:llama-1b", "transformers", "cuda", context=100))
    reserved, ballast = torch.cuda.memory_reserved(), []
    while torch.cuda.memory_reserved() == reserved:
        ballast.append(torch.empty(2**24, dtype=torch.uint8, device="cuda"))
    room = torch.cuda.memory_reserved() + sum(pool.engine(first).describe().weight_bytes.values()) // 2
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties(0).total_memory)
    try:
        second = pool.load(ModelSpec("random:llama-1b", "transformers", "cuda", context=200))
        assert (first.engine, second.gpu_share) == (None, 1)
        assert len(generate(pool.engine(first))) == 6
        assert second.engine is None
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        pool.unload(first)


def measured(engine, count_memory=False, **workload):
    subject = ModelSubject("it", engine, Workload.from_keywords({"prompt_tokens": 16, "new_tokens": 4} | workload))
    return timed(subject, 1, count_memory=count_memory, warmup=0)


def test_a_static_cache_is_not_sized_by_an_earlier_measurement(pool):
    engine, static = load(pool), {"cache_implementation": "static"}
    alone = measured(engine, True, generate=static)
    measured(engine, prompt_tokens=600, generate=static)
    assert measured(engine, True, generate=static).processes[0].memory == alone.processes[0].memory
    assert alone.setup.settings["kv_cache"] == "static on cpu"


def test_prompt_lookup_reuses_no_cache_and_says_so(pool):
    found = measured(load(pool), prompt_tokens=32, cached_tokens=24, generate={"prompt_lookup_num_tokens": 5})
    assert found.notes == ("Only 0 of the 24 cached_tokens came from the engine's cache.",)


def test_what_generate_changes_is_recorded(pool):
    engine = load(pool)
    assert measured(engine, generate={"use_cache": False}).setup.settings["kv_cache"] == "off"
    several = measured(engine, batch_size=2, generate={"temperature": 0.7, "num_return_sequences": 4})
    assert (several.processes[0].batch_size, several.setup.settings["kv_cache"]) == (8, "dynamic on cpu")


def test_beams_are_refused_with_the_way_round(pool, folder):
    edit(folder / "generation_config.json", num_beams=4)
    for engine, asked in ((load(pool), {"num_beams": 2}), (load(pool, folder), {})):
        with pytest.raises(InputError, match='"num_beams": 1'):
            measured(engine, generate=asked)
    assert measured(load(pool, folder), generate={"num_beams": 1}).processes


def test_a_sliding_window_does_not_lower_the_speed_limit(pool, folder):
    edit(folder / "config.json", sliding_window=16)
    assert (load(pool).describe().kv_bytes > 0, load(pool, folder).describe().kv_bytes) == (True, None)
