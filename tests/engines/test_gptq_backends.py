import pytest
from engine_cases import generate, params


@pytest.mark.parametrize("case", params("gptqmodel", device="cpu"), indirect=True)
def test_gptqmodel_takes_its_options_and_its_printed_warning_is_kept(case, pool):
    options = {"backend": "gptq_torch", "dtype": "float16", "trust_remote_code": True}
    setup = pool.engine(pool.load(case.spec(options=options))).describe()
    assert (setup.settings["kernel"], setup.settings["dtype"]) == ("TorchLinear", "float16")
    assert any("overriding trust_remote_code" in warning for warning in setup.warnings)
    assert not any("/" in warning for warning in setup.warnings)


@pytest.mark.parametrize("case", params("auto-gptq", device="cpu"), indirect=True)
def test_auto_gptq_takes_its_options(case, pool):
    engine = pool.engine(pool.load(case.spec(options={"torch_dtype": "bfloat16"})))
    assert engine.describe().settings["dtype"] == "bfloat16"
    assert len(generate(engine, new_tokens=2)) == 2
    assert pool.engine(pool.load(case.spec(options={"use_triton": True}))).describe().settings["kernel"] == "triton"
