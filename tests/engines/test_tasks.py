"""Embedders, rerankers and speech, on tiny checkpoints that are written here."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from engine_cases import generate

from pytest_llmperf import InputError
from pytest_llmperf.backends.pool import Pool
from pytest_llmperf.cli import main
from pytest_llmperf.measure.callable_subject import CallableSubject
from pytest_llmperf.measure.deadline import Deadline
from pytest_llmperf.measure.task_subject import TaskSubject
from pytest_llmperf.measure.trials import TrialPlan
from pytest_llmperf.measure.work.profiled_run import count_work
from pytest_llmperf.records.metrics import summarize
from pytest_llmperf.records.model_spec import ModelSpec
from pytest_llmperf.records.workload import Workload
from support.timing import timed

pytestmark = pytest.mark.engine("transformers")
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
LLAMA = {"model_type": "llama", "vocab_size": 99, "num_key_value_heads": 2, **SMALL}


def bert(name, **config):
    import transformers

    return getattr(transformers, name)(transformers.BertConfig(vocab_size=99, **SMALL, **config)).eval()


def load(folder, name, task=None, **config):
    bert(name, **config).save_pretrained(folder)
    return Pool(print).load(ModelSpec(str(folder), device="cpu", task=task))


@pytest.mark.parametrize(
    ("name", "labels", "task"),
    [("BertModel", 2, "embed"), ("BertForSequenceClassification", 1, "rerank"), ("BertLMHeadModel", 2, "generate")],
)
def test_the_checkpoint_chooses_the_task(tmp_path, name, labels, task):
    assert load(tmp_path, name, num_labels=labels).task == task
    assert Pool(print).wrap(bert(name, num_labels=labels), None).task == task


def test_whatever_sentence_transformers_saved_embeds(tmp_path):
    (tmp_path / "modules.json").write_text(json.dumps([]))
    assert load(tmp_path, "BertForMaskedLM").task == "embed"


@pytest.mark.engine("sentence-transformers")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("saved_by", "task", "shape"), [("SparseEncoder", "embed", (1, 99)), ("CrossEncoder", "rerank", (1,))]
)
def test_a_head_of_sentence_transformers_is_run(tmp_path, saved_by, task, shape):
    import sentence_transformers
    import transformers

    base, saved = str(tmp_path / "base"), str(tmp_path / "saved")
    qwen = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(vocab_size=99, num_key_value_heads=1, **SMALL))
    (bert("BertForMaskedLM") if task == "embed" else qwen).save_pretrained(base)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "yes", "no", "the"]
    transformers.BertTokenizer({word: id_ for id_, word in enumerate(words)}).save_pretrained(base)
    getattr(sentence_transformers, saved_by)(base, device="cpu").save_pretrained(saved)

    engine = Pool(print).load(ModelSpec(saved, device="cpu")).engine

    workload = Workload.from_keywords({"prompt": "yes the"}, engine.task)
    assert (type(engine.model).__name__, engine.task) == (saved_by, task)
    assert tuple(engine.inputs(workload).run(1, print).shape) == shape
    assert any(TaskSubject("m", engine, workload).predict().numbers)
    with pytest.raises(InputError, match=f"leave out this {saved_by}'s head"):
        Pool(print).load(ModelSpec(saved, "transformers", "cpu"))


def test_a_vision_language_model_generates_from_text(tmp_path):
    import transformers

    vision = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, **SMALL}
    config = transformers.LlavaConfig(vision_config=vision, text_config=LLAMA, image_token_index=98)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    assert len(generate(Pool(print).load(ModelSpec(str(tmp_path), device="cpu")).engine, [5, 6, 7])) == 6


@pytest.mark.engine("gptqmodel")  # Its environment has a transformers that knows Voxtral.
def test_a_decoder_that_takes_audio_in_its_prompt_is_refused_for_speech_and_generates_text(tmp_path):
    import transformers

    config = transformers.VoxtralConfig(audio_config=dict(SMALL), text_config=LLAMA, audio_token_id=98)
    transformers.VoxtralForConditionalGeneration(config).save_pretrained(tmp_path)
    speech, text = (Pool(print).load(ModelSpec(str(tmp_path), device="cpu", task=each)) for each in (None, "generate"))
    with pytest.raises(InputError, match="takes its audio within a prompt"):
        speech.engine.inputs(Workload.from_keywords({"audio_s": 2}, "transcribe"))
    assert len(generate(text.engine, [5, 6, 7])) == 6


@pytest.mark.parametrize(
    ("name", "task", "error"),
    [
        ("BertForTokenClassification", None, "fits none of the tasks.*lambda"),
        ("BertForSequenceClassification", None, "fits none of the tasks"),
        ("BertModel", "generate", r"lacks weights that a BertLMHeadModel needs to generate: cls\..*task="),
        ("BertModel", "rerank", "lacks weights .*classifier"),
        ("BertModel", "transcribe", "no class that can transcribe with this model"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, name, task, error):
    with pytest.raises(InputError, match=error):
        load(tmp_path, name, task)


def test_a_wrapped_embedder_is_one_call_on_the_lengths_asked_for():
    model, shapes = bert("BertModel"), set()
    model.register_forward_hook(lambda _module, _inputs, output: shapes.add(tuple(output[0].shape)))
    engine = Pool(print).wrap(model, None).engine

    measurement = timed(
        TaskSubject("m", engine, Workload.from_keywords({"prompt_tokens": [9, 5]}, "embed")),
        count_memory=True,
        same_answers=False,
    )

    figures = summarize(measurement)
    assert (measurement.kind, shapes, measurement.processes[0].prompt_tokens) == ("call", {(2, 9, 16)}, 14)
    assert figures["items_per_second"] * figures["latency_s"] == pytest.approx(2)
    assert figures["tokens_per_second"] is None
    assert figures["peak_memory_bytes"] > sum(measurement.setup.weight_bytes.values())
    with pytest.raises(InputError, match="513 prompt tokens do not fit the context of 512"):
        TaskSubject("m", engine, Workload.from_keywords({"prompt_tokens": 513}, "embed"))


@pytest.mark.parametrize("where", ["new thread", "pool"])
def test_memory_and_work_are_counted_in_another_thread(where):
    import torch

    model, rows = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.ReLU()), torch.ones(512, 256)

    def work():
        with torch.no_grad():
            model(rows)

    def in_a_thread():
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    def counted(function):
        measurement = timed(CallableSubject(function, {}), count_memory=True)
        subject, plan = CallableSubject(function, {}), TrialPlan(Deadline(60))
        totals = count_work(measurement, subject, plan, on_gpu=False, with_trace=False)[0].prefill
        return measurement.processes[0].memory.peak_bytes, totals.flops, totals.operators

    with ThreadPoolExecutor(1) as pool:
        elsewhere = counted(in_a_thread if where == "new thread" else lambda: pool.submit(work).result())
    assert elsewhere == counted(work)
    assert elsewhere[:2] == (4 * (257 * 1024 + 2 * 512 * 1024), 2 * 512 * 256 * 1024)


@pytest.mark.slow
def test_the_doctor_times_an_embedder_as_a_call(tmp_path, capsys):
    bert("BertModel").save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n")
    assert main(["doctor", str(tmp_path), "--device=cpu", "--task=embed"]) == 0
    answer = capsys.readouterr().out.splitlines()[0]
    assert "s a call" in answer
    assert "token" not in answer
