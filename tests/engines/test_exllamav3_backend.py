import json
import shutil

import numpy as np
import pytest
from answer_cases import against, answers_of
from engine_cases import PROMPT, TINY, generate

from pytest_llmperf.backends import InputError, ModelSpec, Request, random_models

pytestmark = [pytest.mark.engine("exllamav3"), pytest.mark.gpu]


def load(pool, model=TINY, **options):
    return pool.engine(pool.load(ModelSpec(str(model), "exllamav3", options=options)))


def test_forced_tokens_give_the_logits_of_one_pass_over_them(pool):
    import torch

    engine = load(pool)
    whole = engine.model.model.forward(torch.tensor([PROMPT]), {})[0, 29:-1].float().cpu().numpy()
    forced = np.array(engine.force(Request([PROMPT[:30]], 10, {}), PROMPT[30:]))
    assert np.abs(forced - whole).max() < 0.05 * np.abs(whole).max()


def test_a_wrong_rope_base_changes_the_answers_and_smaller_chunks_do_not(pool, tmp_path):
    def answers(model, **options):
        return answers_of(load(pool, model, **options), prompt_tokens=512)

    right = random_models.checkpoint("random:llama-1b", "exl3", print)
    wrong = shutil.copytree(right, tmp_path / "model")
    config = json.loads((right / "config.json").read_text())
    (wrong / "config.json").write_text(json.dumps(config | {"rope_theta": 1000.0}))
    first = answers(right)
    assert against(first, answers(right, max_chunk_size=256)).metric.verdict == "pass"
    assert against(first, answers(wrong)).fails


def test_options_reach_the_cache_and_the_generator(pool):
    engine = load(pool, k_bits=8, v_bits=8, max_chunk_size=256)
    assert engine.describe().settings["kv_cache"] == "CacheLayer_quant on cuda:0"
    assert engine.model.max_chunk_size == 256
    assert len(generate(engine, PROMPT * 15)) == 6


def test_misspelt_keywords_are_refused(pool):
    with pytest.raises(InputError, match="Did you mean 'k_bits'"):
        load(pool, k_bit=4)
    with pytest.raises(InputError, match="Did you mean 'top_k'"):
        generate(load(pool), topk=4)
