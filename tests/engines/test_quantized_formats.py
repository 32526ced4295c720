"""The formats that transformers loads itself: each is described by what its layers really hold."""

import pytest
from engine_cases import TINY, generate

from pytest_llmperf.backends import ModelSpec, random_models

pytestmark = pytest.mark.engine("gptqmodel")  # Its environment is the one that has these libraries.
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def load(pool, device, **options):
    return pool.engine(pool.load(ModelSpec(TINY, "transformers", device, options=options)))


def run(pool, device, **options):
    engine = load(pool, device, **options)
    assert len(generate(engine)) == 6
    return engine


def described(engine):
    setup = engine.describe()
    return *map(setup.settings.get, ("quantization", "bits", "kernel")), [each.code for each in setup.findings]


def saved_bytes(layer):
    return sum(each.nbytes for name, each in layer.state_dict().items() if "quant_state" not in name)


@on_each_device
@pytest.mark.parametrize(
    ("options", "bits", "kernel"),
    [
        ({"load_in_4bit": True}, "4", "Linear4bit"),
        ({"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, "4", "Linear4bit"),
        ({"load_in_8bit": True}, "8", "Linear8bitLt"),
    ],
)
def test_bitsandbytes_weighs_what_it_saves(pool, device, options, bits, kernel):
    from transformers import BitsAndBytesConfig

    from pytest_llmperf.backends.pytorch import memory

    engine = load(pool, device, quantization_config=BitsAndBytesConfig(**options))
    layer = engine.model.model.layers[0].mlp.up_proj
    assert sum(memory.weight_bytes([layer]).values()) == pytest.approx(saved_bytes(layer), abs=8)
    assert engine.peak_memory(lambda: generate(engine)).source.endswith("with scales")
    assert described(engine) == ("bitsandbytes", bits, kernel, [])


@on_each_device
@pytest.mark.parametrize(("name", "kernel"), [("Int8WeightOnly", "Int8Tensor"), ("Float8WeightOnly", "Float8Tensor")])
def test_torchao(pool, device, name, kernel):
    import torchao.quantization
    from transformers import TorchAoConfig

    config = TorchAoConfig(getattr(torchao.quantization, f"{name}Config")())
    engine, whole = run(pool, device, quantization_config=config), run(pool, device)
    assert described(engine) == ("torchao", "8", kernel, [])
    assert described(whole) == (None, None, None, [])
    assert sum(engine.describe().weight_bytes.values()) < 0.8 * sum(whole.describe().weight_bytes.values())


@on_each_device
@pytest.mark.parametrize(("scheme", "bits"), [("W4A16", "4"), ("FP8_DYNAMIC", "8")])
def test_compressed_tensors_is_unpacked_by_its_first_call(pool, device, tmp_path, scheme, bits):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(random_models.checkpoint(TINY, "dense", print), dtype="bfloat16")
    apply_quantization_config(model, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"]))
    for name, each in model.named_parameters():
        if name.endswith(("_scale", "_zero_point")):
            each.data.fill_(0.01 if name.endswith("_scale") else 0)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    engine = pool.engine(pool.load(ModelSpec(str(tmp_path), device=device)))

    assert described(engine) == ("compressed-tensors", bits, "Linear", [])
    generate(engine)
    assert described(engine) == ("compressed-tensors", "16", None, ["weights_unpacked"])
