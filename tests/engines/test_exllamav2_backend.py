from functools import partial

import numpy as np
import pytest
from answer_cases import against, answers_of
from engine_cases import PROMPT, TINY, generate

from pytest_llmperf.backends import InputError, ModelSpec, Request, random_models

pytestmark = [pytest.mark.engine("exllamav2"), pytest.mark.gpu]


def load(pool, model=TINY, **options):
    return pool.engine(pool.load(ModelSpec(model, "exllamav2", options=options)))


def test_attention_is_causal(pool):
    import torch

    model = load(pool).model.model
    short, long = (model.forward(torch.tensor([ids]))[0, :8].float() for ids in (PROMPT[:8], PROMPT))
    assert (short - long).abs().max() < 0.05 * short.abs().max()


def test_warm_up_outlasts_the_capture_of_graphs(pool):
    engine = load(pool)
    assert engine.warmup_tokens > 205
    before = generate(engine, new_tokens=2)
    needed = engine.warmup_tokens
    assert len(generate(engine, new_tokens=needed)) == needed
    assert engine.warmup_tokens == 0
    assert generate(engine, new_tokens=2) == before
    assert load(pool, no_graphs=True).warmup_tokens == 0


def test_options_reach_the_config_the_cache_and_the_generator(pool):
    engine = load(pool, no_sdpa=False, no_flash_attn=True, no_xformers=True, cache="ExLlamaV2Cache_Q8", max_q_size=4)
    settings = engine.describe().settings
    assert (settings["attention"], settings["kv_cache"]) == ("sdpa", "ExLlamaV2Cache_Q8 on cuda:0")
    assert engine.model.logits_pinned.shape[1] == 4


def test_speculation_still_gives_every_token(pool):
    assert len(generate(load(pool, use_ngram_draft=True), new_tokens=20)) == 20


def test_draft_that_guessed_past_the_cached_prefix_is_no_cache_hit(pool):
    engine, prompt = load(pool, use_ngram_draft=True), PROMPT * 3
    engine.generate(Request([prompt[:100]], 1, {}, cached_tokens=0), print)
    reply = engine.generate(Request([prompt], 2, {}, cached_tokens=100), print)
    assert reply.cached_tokens == 100 + engine.model.num_draft_tokens


def test_prompt_longer_than_a_chunk(pool):
    assert len(generate(load(pool, max_input_len=256), PROMPT * 15)) == 6


def test_misspelt_keywords_are_refused(pool):
    with pytest.raises(InputError, match="Did you mean 'no_graphs'"):
        load(pool, no_graph=True)
    with pytest.raises(InputError, match="Did you mean 'token_repetition_penalty'"):
        generate(load(pool), repetition_penalty=1.1)


def test_bare_model_can_be_wrapped(pool):
    model = load(pool).model.model
    slot = pool.wrap(model, None)
    assert len(generate(pool.engine(slot))) == 6
    pool.unload(slot)
    assert model.modules


def test_cpu_is_refused(pool):
    with pytest.raises(InputError, match="only on CUDA"):
        pool.load(ModelSpec(TINY, "exllamav2", "cpu"))


def forced(engine):
    engine.reset()
    return np.array(engine.force(Request([PROMPT[:30]], 10, {}), PROMPT[30:]))


def streaming(pool, **options):
    from exllamav2.generator import ExLlamaV2StreamingGenerator

    own = load(pool, **options).model
    return pool.engine(pool.wrap(ExLlamaV2StreamingGenerator(own.model, own.cache, own.tokenizer), None))


@pytest.mark.parametrize("make", [load, streaming, partial(load, use_ngram_draft=True)])
def test_forced_tokens_give_the_logits_of_one_pass_over_them(pool, make):
    import torch

    engine = make(pool)
    whole = engine.model.model.forward(torch.tensor([PROMPT]))[0, 29:-1].float().cpu().numpy()
    assert np.abs(forced(engine) - whole).max() < 0.02 * np.abs(whole).max()


def test_a_random_model_is_exl2_with_the_weights_of_the_gptq_one(pool):
    gptq = ModelSpec(str(random_models.checkpoint(TINY, "gptq", print)), "exllamav2")
    engines = load(pool), pool.engine(pool.load(gptq))
    assert [each.describe().settings["quantization"] for each in engines] == ["exl2", "gptq"]
    one, other = map(forced, engines)
    assert np.abs(one - other).max() < 0.02 * np.abs(one).max()


def test_a_wrong_rope_base_changes_the_answers_and_another_generator_does_not(pool):
    def answers(make, **options):
        return answers_of(make(pool, model="random:llama-1b", **options), prompt_tokens=512)

    first = answers(load)
    assert against(first, answers(streaming)).metric.verdict == "pass"
    assert against(first, answers(load, rotary_embedding_base=1000.0)).fails


def test_a_streaming_generator_computes_only_what_is_not_cached(pool):
    engine = streaming(pool)
    whole = generate(engine, new_tokens=1)
    engine.generate(Request([PROMPT[:30]], 1, {}, cached_tokens=0), print)
    steps = []
    assert engine.generate(Request([PROMPT], 1, {}, cached_tokens=30), steps.extend).cached_tokens == 30
    assert steps == whole
    assert engine.generate(Request([PROMPT], 1, {}), print).cached_tokens == 0
