"""A real model answers a real question, so the loading, the chat template and the ids are all right."""

import json
import shutil

import awq_on_cpu
import pytest
import smollm2
from engine_cases import ONE_THREAD, generate

from pytest_llmperf.backends import ModelSpec

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def load(pool, model, backend=None, **options):
    return pool.engine(pool.load(ModelSpec(str(model), backend, "cpu", options=options)))


def answer(engine):
    ids = generate(engine, engine.tokenize(QUESTION), new_tokens=7)
    return engine.tokenizer.decode(ids)


@pytest.mark.engine("transformers")
def test_unquantized_from_the_hub(pool, said):
    assert "Paris" in answer(load(pool, smollm2.REPOSITORY))
    assert said[0].endswith("with transformers, since it is not quantized")


@pytest.mark.engine("llama-cpp")
def test_gguf(pool):
    engine = load(pool, smollm2.quantized("gguf"), **ONE_THREAD)
    assert "Paris" in answer(engine)
    assert (engine.describe().backend, engine.describe().settings["quantization"]) == ("llama-cpp", "Q8_0")


@pytest.mark.engine("llama-cpp")
def test_gguf_tokenizes_as_the_original_does(pool):
    spec = ModelSpec(str(smollm2.quantized("gguf")), tokenizer=smollm2.REPOSITORY)
    original, own = pool.engine(pool.load(spec)), load(pool, spec.model)
    assert original.tokenizer.name_or_path == smollm2.REPOSITORY
    for text in (QUESTION, "Ça va? 1234"):
        assert own.tokenize(text) == original.tokenize(text)


@pytest.mark.engine("gptqmodel")
@pytest.mark.parametrize("method", ["gptq", "awq"])
@pytest.mark.parametrize("backend", [None, "transformers"])
def test_gptqmodel_directly_and_through_transformers(pool, method, backend):
    engine = load(pool, smollm2.quantized(method), backend)
    assert "Paris" in answer(engine)
    setup = engine.describe()
    assert setup.backend == (backend or "gptqmodel")
    assert (setup.settings["quantization"], setup.settings["bits"]) == (method, "4")
    assert setup.settings["kernel"]


@pytest.mark.engine("gptqmodel")  # Its environment is the one that has bitsandbytes.
def test_bitsandbytes_through_transformers(pool, tmp_path):
    from transformers import BitsAndBytesConfig

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    quantized = load(pool, smollm2.REPOSITORY, quantization_config=config)
    quantized.model.save_pretrained(tmp_path)
    quantized.tokenizer.save_pretrained(tmp_path)
    engine = load(pool, tmp_path)
    assert "Paris" in answer(engine)
    settings = engine.describe().settings
    assert (settings["quantization"], settings["bits"], settings["kernel"]) == ("bitsandbytes", "4", "Linear4bit")


def as_it_is(folder, tmp_path):
    return folder, {}


def with_its_head(folder, tmp_path):
    from safetensors.numpy import load_file, save_file

    weights = shutil.copytree(folder, tmp_path / "model") / "model.safetensors"
    tensors = load_file(weights)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].copy()}, weights, {"format": "pt"})
    return weights.parent, {}


def in_shards(folder, tmp_path):
    from safetensors.numpy import load_file, save_file

    model = shutil.copytree(folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(folder / "model.safetensors")
    shards = {name: f"model-0000{2 if 'embed' in name else 1}-of-00002.safetensors" for name in tensors}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, model / shard, {"format": "pt"})
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return model, {}


def in_the_hubs_cache(folder, tmp_path):
    """Under the original's name, since auto-gptq asks the hub for the model's type whatever the options say."""
    name, commit = smollm2.REPOSITORY, "0" * 40
    shutil.copytree(folder, tmp_path / f"models--{name.replace('/', '--')}" / "snapshots" / commit)
    return name, {"revision": commit, "options": {"cache_dir": str(tmp_path), "local_files_only": True}}


@pytest.mark.engine("auto-gptq")
@pytest.mark.parametrize("stored", [as_it_is, with_its_head, in_shards, in_the_hubs_cache])
def test_auto_gptq_with_tied_embeddings(pool, tmp_path, stored):
    model, more = stored(smollm2.quantized("gptq"), tmp_path)
    engine = pool.engine(pool.load(ModelSpec(str(model), device="cpu", **more)))
    assert "Paris" in answer(engine)
    setup = engine.describe()
    assert (setup.backend, setup.settings["kernel"]) == ("auto-gptq", "cuda_old (naive torch)")
    assert not any("tied embeddings" in warning for warning in setup.warnings)
    assert any("very slow" in warning for warning in setup.warnings)


@pytest.mark.engine("auto-gptq")
def test_wrapped_auto_gptq_warns_of_lost_embeddings_whatever_the_memory_held(pool):
    model = load(pool, smollm2.quantized("gptq")).model
    assert not pool.engine(pool.wrap(model, None)).describe().warnings
    weight = model.model.get_input_embeddings().weight.data
    for left_over in (0.0, 0.01, float("nan")):
        weight.fill_(left_over)
        assert "tied embeddings" in pool.engine(pool.wrap(model, None)).describe().warnings[0]
    assert weight.isnan().all()


@pytest.mark.engine("autoawq")
def test_autoawq_that_cannot_fuse(pool, monkeypatch):
    awq_on_cpu.apply(monkeypatch)
    engine = load(pool, smollm2.quantized("awq"), fuse_layers=True)
    assert "Paris" in answer(engine)
    setup = engine.describe()
    assert (setup.backend, setup.settings["fused_layers"]) == ("autoawq", "no")
    assert any("Skipping fusing" in warning for warning in setup.warnings)
