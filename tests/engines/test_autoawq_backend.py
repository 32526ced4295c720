import pytest
from engine_cases import params


@pytest.mark.parametrize("case", params("autoawq", device="cpu"), indirect=True)
def test_fused_layers_have_a_cache_of_their_own(case, pool):
    """They run only with compiled kernels, so one stands idle beside the others."""
    from awq.modules.fused.attn import QuantAttentionFused

    from pytest_llmperf.backends.engines import autoawq

    plain = pool.engine(pool.load(case.spec()))
    assert "autoawq-kernels and flash-attn" in plain.describe().findings[0].fix
    model = plain.model
    model.model.generation_config.use_cache, model.config.max_seq_len = False, 512
    model.model.idle = QuantAttentionFused(256, 8, 2, None, None, "cpu", max_seq_len=512)

    fused = autoawq.wrap(model, None)

    assert fused.describe().settings["kv_cache"] == "of the fused layers"
    keys_and_values = 2 * 512 * 2 * 32 * 2
    assert fused.peak_memory(list).peak_bytes == sum(fused.describe().weight_bytes.values()) + keys_and_values
    model.model.idle.start_pos = 40
    fused.reset()
    assert model.model.idle.start_pos == 0
