import json
import sys

import pytest

from pytest_llmperf.backends import InputError, ModelSpec, UnavailableError, checkpoints, detection
from pytest_llmperf.backends.loading import Loader

ENGINES = ("awq", "auto_gptq", "gptqmodel", "exllamav2", "exllamav3", "llama_cpp")
LLAMA = {"model_type": "llama"}


def safetensors(*names):
    header = json.dumps(dict.fromkeys(names)).encode()
    return len(header).to_bytes(8, "little") + header


def quantized(method):
    return {"config.json": {**LLAMA, "quantization_config": {"quant_method": method}}}


@pytest.fixture
def folder(tmp_path):
    def make(files):
        for name, content in files.items():
            path = tmp_path / "model" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return str(tmp_path / "model")

    return make


@pytest.fixture
def installed(monkeypatch, tmp_path):
    """Decides which engines can be found. Detection imports none, so an empty file is enough."""

    def only(*names):
        for name in (*ENGINES, "tokenizers"):
            if name in names:
                (tmp_path / f"{name}.py").touch()
                monkeypatch.delitem(sys.modules, name, raising=False)
            else:
                monkeypatch.setitem(sys.modules, name, None)
        monkeypatch.syspath_prepend(tmp_path)

    return only


@pytest.mark.parametrize(
    ("files", "backend", "why"),
    [
        ({"config.json": LLAMA, "model.safetensors": safetensors("a.weight")}, "transformers", "not quantized"),
        ({"config.json": LLAMA, "model.safetensors": b"\xff" * 20}, "transformers", "not quantized"),
        ({"config.json": LLAMA, "model.safetensors": b"", "a.gguf": b""}, "transformers", "not quantized"),
        (quantized("bitsandbytes"), "transformers", "says bitsandbytes"),
        (quantized("gptq"), "gptqmodel", "says gptq"),
        (quantized("AWQ"), "autoawq", "says awq"),
        (quantized("exl2"), "exllamav2", "says exl2"),
        (quantized("exl3"), "exllamav3", "says exl3"),
        ({"config.json": LLAMA, "quantize_config.json": {}}, "gptqmodel", "quantize_config.json"),
        ({"config.json": LLAMA, "quant_config.json": {}}, "autoawq", "quant_config.json"),
        ({"config.json": LLAMA, "a.safetensors": safetensors("a.q_invperm")}, "exllamav2", "EXL2 tensors"),
        ({"config.json": LLAMA, "a.Q4_0.gguf": b""}, "llama-cpp", "only GGUF"),
        ({"Q4_0/a.gguf": b""}, "llama-cpp", "only GGUF"),
    ],
)
def test_checkpoint_decides(folder, installed, files, backend, why):
    installed()
    choice = detection.choose(ModelSpec(folder(files)))
    assert choice.backend == backend
    assert why in choice.why


@pytest.mark.parametrize("spec", [ModelSpec("models/a.GGUF"), ModelSpec("someone/a", file="*Q4*")])
def test_gguf_is_known_by_its_name_alone(spec):
    assert detection.choose(spec).backend == "llama-cpp"


@pytest.mark.parametrize(
    ("method", "engines", "backend"),
    [
        ("gptq", ("auto_gptq", "gptqmodel"), "gptqmodel"),
        ("gptq", ("auto_gptq",), "auto-gptq"),
        ("gptq", ("exllamav2", "tokenizers"), "exllamav2"),
        ("awq", ("gptqmodel",), "gptqmodel"),
    ],
)
def test_installed_engine_is_preferred(folder, installed, method, engines, backend):
    installed(*engines)
    assert detection.choose(ModelSpec(folder(quantized(method)))).backend == backend


def test_with_no_engine_the_skip_names_the_usual_one(folder, installed, pool):
    installed()
    with pytest.raises(UnavailableError, match="pip install gptqmodel"):
        pool.load(ModelSpec(folder(quantized("gptq"))))


def test_checkpoint_is_inspected_once(folder):
    loader, spec = Loader(print), ModelSpec(folder(quantized("exl2")))
    assert loader.resolve(spec).backend == "exllamav2"
    folder({"config.json": LLAMA})
    assert loader.resolve(spec).backend == "exllamav2"
    assert Loader(print).resolve(spec).backend == "transformers"


@pytest.mark.engine("transformers")
def test_wrong_backend_or_path_is_explained(pool, tmp_path):
    with pytest.raises(InputError, match="backend='llama-cpp'"):
        pool.load(ModelSpec("a.gguf", "transformers"))
    with pytest.raises(InputError, match="no such file or folder"):
        pool.load(ModelSpec(str(tmp_path / "absent")))


GGUFS = dict.fromkeys(("a.Q4_0.gguf", "a.Q4_K_M.gguf", "Q8/a-00001-of-00002.gguf", "Q8/a-00002-of-00002.gguf"), b"")


@pytest.mark.parametrize(
    ("pattern", "name"),
    [("*q4_k_m*", "a.Q4_K_M.gguf"), ("Q8/*", "a-00001-of-00002.gguf"), ("a-00002-*", "a-00001-of-00002.gguf")],
)
def test_file_picks_one_gguf(folder, pattern, name):
    assert checkpoints.gguf_file(ModelSpec(folder(GGUFS), file=pattern)).name == name


@pytest.mark.parametrize(
    ("pattern", "message"),
    [(None, "several .*: Q8/a.gguf, a.Q4_0"), ("*Q4*", "matches 2 .*: a.Q4_0"), ("*Q2*", "matches 0 .*Q4_K_M")],
)
def test_file_that_picks_none_or_several_lists_the_choices(folder, pattern, message):
    with pytest.raises(InputError, match=message):
        checkpoints.gguf_file(ModelSpec(folder(GGUFS), file=pattern))


def test_missing_gguf_is_explained(folder):
    with pytest.raises(InputError, match="holds no GGUF"):
        checkpoints.gguf_file(ModelSpec(folder({"config.json": LLAMA})))
    with pytest.raises(InputError, match="as file="):
        checkpoints.gguf_file(ModelSpec("someone/repository/a.gguf"))
