"""Real faults change a real model's answers on each engine, and rounding does not."""

import shutil

import answer_cases as cases
import awq_on_cpu
import pytest
import smollm2
from answer_cases import against, answers_of, loaded
from engine_cases import ONE_THREAD

from pytest_llmperf.backends import ModelSpec
from pytest_llmperf.measure.task_subject import TaskSubject
from pytest_llmperf.records.workload import Workload

engine = pytest.mark.engine
CHAT = [{"role": "user", "content": "My secret plan is zebra."}]
ON_TORCH = [
    pytest.param(("transformers", None, {"dtype": "float32"}), id="transformers", marks=engine("transformers")),
    pytest.param(("gptqmodel", "gptq", {}), id="gptqmodel", marks=engine("gptqmodel")),
    pytest.param(("auto-gptq", "gptq", {}), id="auto-gptq", marks=engine("auto-gptq")),
    pytest.param(("autoawq", "awq", {"fuse_layers": False}), id="autoawq", marks=engine("autoawq")),
]
SHORT = {"prompt_tokens": 64}


@pytest.fixture(scope="module")
def smol(request):
    """An engine, and its answers."""
    backend, file_format, options = request.param
    with pytest.MonkeyPatch.context() as patch:
        if backend == "autoawq":
            awq_on_cpu.apply(patch)
        with loaded(smollm2.quantized(file_format) if file_format else smollm2.REPOSITORY, backend, **options) as one:
            yield one, answers_of(one, **SHORT)


@pytest.mark.slow
@pytest.mark.parametrize("smol", ON_TORCH, indirect=True)
@pytest.mark.parametrize("fault", cases.FAULTS)
def test_a_fault_changes_them(smol, fault):
    with cases.FAULTS[fault](smol[0]):
        assert against(smol[1], answers_of(smol[0], **SHORT)).fails


@pytest.mark.slow
@pytest.mark.parametrize("smol", ON_TORCH[:1], indirect=True)
def test_four_bits_change_them_and_eight_do_not(smol):
    with cases.rounded_to(8)(smol[0]):
        eight = answers_of(smol[0], **SHORT)
    with cases.rounded_to(4)(smol[0]):
        four = answers_of(smol[0], **SHORT)
    assert (against(smol[1], eight).fails, against(eight, four).fails) == (False, True)


@pytest.mark.parametrize("backend", [pytest.param(name, marks=engine(name)) for name in ("gptqmodel", "auto-gptq")])
def test_four_bits_for_eight_in_gptq(backend):
    with loaded(smollm2.quantized("gptq8"), backend) as eight, loaded(smollm2.quantized("gptq"), backend) as four:
        found = against(answers_of(eight, **SHORT), answers_of(four, **SHORT))
    assert found.fails


@pytest.mark.slow
@engine("transformers")
@pytest.mark.parametrize("model", [smollm2.REPOSITORY, "random:moe-tiny"])
def test_rounding_does_not_change_them(model):
    with loaded(model, dtype="float32") as one:
        first, others = answers_of(one, **SHORT), [answers_of(one, **SHORT, batch_size=3)]
        with cases.other_threads(one):
            others.append(answers_of(one, **SHORT))
    for options in cases.HARMLESS_OPTIONS.values():
        with loaded(model, **options) as one:
            others.append(answers_of(one, **SHORT))
    assert [against(first, each).metric.verdict for each in others] == ["pass"] * 5


@pytest.mark.gpu
@engine("transformers")
def test_on_a_gpu_a_wrong_rope_base_changes_them_and_the_device_does_not():
    with loaded("random:llama-1b") as on_cpu:
        first = answers_of(on_cpu, prompt_tokens=512)
    with loaded("random:llama-1b", device="cuda") as on_gpu:
        assert against(first, answers_of(on_gpu, prompt_tokens=512)).metric.verdict == "pass"
        with cases.wrong_rope_base(on_gpu):
            assert against(first, answers_of(on_gpu, prompt_tokens=512)).fails


def gguf_answers(model, **options):
    with loaded(model, **ONE_THREAD | options) as one:
        return answers_of(one, **SHORT)


@engine("llama-cpp")
def test_faults_in_llama_cpp(tmp_path):
    import gguf

    (right,) = smollm2.quantized("gguf").glob("*.gguf")
    for tensor in gguf.GGUFReader(skipping := shutil.copy(right, tmp_path), "r+").tensors:
        if tensor.name in ("blk.15.ffn_down.weight", "blk.15.attn_output.weight"):
            tensor.data[:] = 0
    wrong = [gguf_answers(right, rope_freq_base=1e4), gguf_answers(skipping), gguf_answers(smollm2.quantized("gguf4"))]
    with loaded(right, **ONE_THREAD) as one:
        first, decode = answers_of(one, **SHORT), one.model.eval

        def overwrite_the_cache(ids):
            one.model.n_tokens -= len(ids) == 1
            decode(ids)

        one.model.eval = overwrite_the_cache
        wrong.append(answers_of(one, **SHORT))
    assert [against(first, each).fails for each in wrong] == [True] * 4


@engine("llama-cpp")
def test_rounding_in_llama_cpp_and_against_transformers():
    model = smollm2.quantized("gguf")
    first = gguf_answers(model)
    others = [gguf_answers(model, **each) for each in ({"flash_attn": True}, {"n_batch": 8}, {"n_threads": 2})]
    with loaded(smollm2.REPOSITORY, "transformers") as original:
        others.append(answers_of(original, **SHORT))
    assert [against(first, each).metric.verdict for each in others] == ["pass"] * 4


@pytest.mark.slow
@engine("transformers")
def test_another_chat_template_is_named():
    with loaded(smollm2.REPOSITORY) as one:
        first = answers_of(one, messages=CHAT)
        one.tokenizer.chat_template = "{{ messages[0]['content'][:40] }}"
        found = against(first, answers_of(one, messages=CHAT))
    assert found.fails
    assert "chat template" in found.causes[0]


@pytest.mark.slow
@engine("transformers")
def test_a_model_without_a_tokenizer_gets_made_up_ids(pool):
    with loaded(smollm2.REPOSITORY) as one:
        wrapped = pool.wrap(one.model, None).engine
        first = answers_of(wrapped)
        with cases.skipped_layer(wrapped):
            assert (first.source, against(first, answers_of(wrapped)).fails) == ("ids", True)


def of_task(pool, model, tokenizer=None, **workload):
    one = pool.wrap(model, tokenizer).engine
    return TaskSubject("the model", one, Workload.from_keywords(workload, one.task)).predict()


@pytest.mark.slow
@engine("sentence-transformers")
def test_an_embedder_with_another_pooling_or_no_normalisation(pool):
    from sentence_transformers import SentenceTransformer, models

    whole = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    encoder, mean, normalise = whole
    first = of_task(pool, whole)
    wrong = [[encoder, models.Pooling(384, "cls"), normalise], [encoder, mean]]
    wrong = [of_task(pool, SentenceTransformer(modules=each, device="cpu")) for each in wrong]
    assert [against(first, each).fails for each in wrong] == [True, True]
    assert against(first, of_task(pool, whole.bfloat16())).metric.verdict == "pass"


@pytest.mark.slow
@engine("transformers")
def test_a_reranker_that_has_lost_a_layer(pool):
    one = pool.engine(pool.load(ModelSpec("cross-encoder/ms-marco-MiniLM-L6-v2", "transformers", "cpu")))
    first = of_task(pool, one.model, one.tokenizer)
    assert against(first, of_task(pool, one.model.bfloat16(), one.tokenizer)).metric.verdict == "pass"
    del one.model.bert.encoder.layer[3]
    assert against(first, of_task(pool, one.model, one.tokenizer)).fails


@pytest.mark.slow
@engine("transformers")
def test_speech_that_has_lost_a_layer(pool):
    one = pool.engine(pool.load(ModelSpec("openai/whisper-tiny", device="cpu")))
    first = of_task(pool, one.model, audio_s=1)
    assert against(first, of_task(pool, one.model.bfloat16(), audio_s=1)).metric.verdict == "pass"
    one.model.model.decoder.layers[1].fc2.weight.data.zero_()
    assert against(first, of_task(pool, one.model, audio_s=1)).fails
