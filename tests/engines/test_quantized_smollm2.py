"""A real model answers a real question, so the loading, the chat template and the ids are all right."""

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
    assert said[0].endswith("with transformers, since it has no quantization config")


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


@pytest.mark.engine("auto-gptq")
def test_auto_gptq_warns_of_the_tied_head_that_it_loses(pool):
    assert "loaded as zeros" in load(pool, smollm2.quantized("gptq")).describe().warnings[0]


@pytest.mark.engine("auto-gptq")
def test_auto_gptq(pool, tmp_path):
    from safetensors.numpy import load_file, save_file

    weights = shutil.copytree(smollm2.quantized("gptq"), tmp_path / "model") / "model.safetensors"
    tensors = load_file(weights)
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].copy()}, weights, {"format": "pt"})
    engine = load(pool, weights.parent, torch_dtype="float32")
    assert "Paris" in answer(engine)
    setup = engine.describe()
    assert (setup.backend, setup.settings["kernel"]) == ("auto-gptq", "cuda_old (naive torch)")
    assert not any("loaded as zeros" in warning for warning in setup.warnings)
    assert any("very slow" in warning for warning in setup.warnings)


@pytest.mark.engine("autoawq")
def test_autoawq_that_cannot_fuse(pool, monkeypatch):
    awq_on_cpu.apply(monkeypatch)
    engine = load(pool, smollm2.quantized("awq"), fuse_layers=True)
    assert "Paris" in answer(engine)
    setup = engine.describe()
    assert (setup.backend, setup.settings["fused_layers"]) == ("autoawq", "no")
    assert any("Skipping fusing" in warning for warning in setup.warnings)
