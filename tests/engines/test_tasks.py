"""Embedders, rerankers and speech, on tiny checkpoints that are written here."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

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


@pytest.mark.parametrize(
    ("name", "task", "error"),
    [
        ("BertForTokenClassification", None, "fits none of the tasks.*lambda"),
        ("BertForSequenceClassification", None, "fits none of the tasks"),
        ("BertModel", "generate", r"lacks weights that a BertLMHeadModel needs to generate: cls\..*task="),
        ("BertModel", "rerank", "lacks weights .*classifier"),
        ("BertModel", "transcribe", "no class in which this model can transcribe"),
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
