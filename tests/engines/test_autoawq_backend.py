import pytest
from engine_cases import params


@pytest.mark.parametrize("case", params("autoawq", device="cpu"), indirect=True)
@pytest.mark.parametrize("in_a_plain_list", [False, True], ids=["as-in-0.2", "as-in-0.1"])
def test_fused_layers_have_a_cache_of_their_own(case, pool, in_a_plain_list):
    """They run only with compiled kernels, so one stands idle beside the others."""
    from awq.modules.fused.attn import QuantAttentionFused

    from pytest_llmperf.backends.engines import autoawq

    plain = pool.engine(pool.load(case.spec()))
    assert "autoawq-kernels and flash-attn" in plain.describe().findings[0].fix
    model = plain.model
    model.model.generation_config.use_cache, model.config.max_seq_len = False, 512
    idle = QuantAttentionFused(256, 8, 2, None, None, "cpu", max_seq_len=512)
    model.model.idle = [idle] if in_a_plain_list else idle

    fused = autoawq.wrap(model, None)

    assert fused.describe().settings["kv_cache"] == "of the fused layers"
    keys_and_values = 2 * 512 * 2 * 32 * 2
    assert fused.peak_memory(list).peak_bytes == sum(fused.describe().weight_bytes.values()) + keys_and_values
    idle.start_pos = 40
    fused.reset()
    assert idle.start_pos == 0
