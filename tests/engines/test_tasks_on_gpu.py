"""Embedders, rerankers, speech, sets of prompts and load, through the plugin on a GPU. Nothing is downloaded."""

import shutil

import pytest

from support.project import QUICK

pytestmark = [pytest.mark.gpu, pytest.mark.engine("transformers")]
SMALL = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Made before pytester starts, which would forget torch afterwards. It cannot be imported twice."""
    import transformers as hf

    folder = tmp_path_factory.mktemp("checkpoints")
    bert = hf.BertConfig(vocab_size=99, num_labels=1, **SMALL)
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    whisper = hf.WhisperConfig(vocab_size=99, encoder_layers=1, decoder_layers=1, begin_suppress_tokens=None, **ids)
    saved = {
        "embedder": [hf.BertModel(bert)],
        "reranker": [hf.BertForSequenceClassification(bert)],
        "whisper": [hf.WhisperForConditionalGeneration(whisper), hf.WhisperFeatureExtractor()],
        "ctc": [hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**SMALL)), hf.Wav2Vec2FeatureExtractor()],
    }
    for name, parts in saved.items():
        for part in parts:
            part.save_pretrained(folder / name)
    for name in ("embedder", "reranker"):
        (folder / name / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n")
    return folder


def record_and_check(project, source):
    """The run's entries, each of which was compared with its baseline."""
    project.configure(injected=False)
    project.write(source)
    assert project.update(*QUICK).ret == 0
    assert project.check(*QUICK).ret == 0
    assert set(project.verdicts) <= {"pass", "improved", "inconclusive"}
    return project.entries


@pytest.mark.parametrize(
    "markers",
    [
        pytest.param(
            [
                {"model": "embedder", "prompt_tokens": [64, 16]},
                {"model": "reranker", "prompt_tokens": 64, "batch_size": 4},
                {"model": "whisper", "audio_s": 40, "new_tokens": 8},
                {"model": "ctc", "audio_s": 2},
                {"model": "random:llama-tiny", "prompts": ["Hello", "Hello " * 200], "new_tokens": 8},
            ],
            id="transformers",
        ),
        pytest.param(
            [{"model": model, "backend": "sentence-transformers"} for model in ("embedder", "reranker")],
            id="sentence-transformers",
            marks=pytest.mark.engine("sentence-transformers"),
        ),
    ],
)
def test_each_runs_on_the_gpu_and_its_memory_and_kernels_are_counted(project, checkpoints, markers):
    shutil.copytree(checkpoints, project.path, dirs_exist_ok=True)
    source = f"""
        MARKS = [pytest.mark.llmperf(**each) for each in {markers!r}]

        @pytest.mark.parametrize("place", [pytest.param(place, marks=mark) for place, mark in enumerate(MARKS)])
        def test_it(llmperf, place):
            llmperf.assert_on_gpu()
    """
    entries = record_and_check(project, source)

    assert len(entries) == len(markers)
    for entry in entries:
        memory, weights = entry["metrics"]["peak_memory_bytes"], entry["measurement"]["setup"]["weight_bytes"]
        assert memory["value"] == memory["baseline"] > sum(weights.values())
    assert [each["work"]["prefill"]["kernels"] > 0 for each in project.baselines().values()] == [True] * len(markers)


def test_under_load_a_request_lasts_until_its_kernel_has_run(project):
    source = """
        def test_it(llmperf):
            import torch

            token = torch.ones(1, dtype=torch.long, device="cuda")

            def queue_kernel():
                torch.cuda._sleep(100_000_000)  # Cycles: over 25 ms below 4 GHz.

            def stream():
                queue_kernel()
                yield 1

            async def tensors():
                queue_kernel()
                yield token + 1

            for target in (queue_kernel, stream, tensors):
                result = llmperf.under_load(target, users=4, requests=40, name=target.__name__)
                assert min(request.latency_s for request in result.trials) > 0.025
    """
    assert [entry["measurement"]["kind"] for entry in record_and_check(project, source)] == ["load"] * 3
