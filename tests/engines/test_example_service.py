"""The examples that guard a whole service, on their real models."""

import shutil
from pathlib import Path

import pytest

from support.project import QUICK
from support.records import verdict_when_slowed

pytestmark = [pytest.mark.engine("transformers"), pytest.mark.slow]
EXAMPLES = Path(__file__).parents[2] / "examples"


def test_each_part_and_the_whole_are_recorded_and_checked(project):
    project.configure(injected=False)
    shutil.copytree(EXAMPLES / "service", project.path, dirs_exist_ok=True)
    project.update(*QUICK).assert_outcomes(passed=4)
    embedder, generator, reranker, whole = project.baselines().values()
    assert [each["kind"] for each in (embedder, reranker, generator, whole)] == ["call", "call", "stream", "stream"]
    assert whole["summary"]["peak_memory_bytes"] > generator["summary"]["peak_memory_bytes"]
    assert whole["work"]["decode"]["flops"] == pytest.approx(generator["work"]["decode"]["flops"], rel=0.25)

    assert project.check(*QUICK).ret == 0
    assert all(stage["baseline"] for stage in project.entries[-1]["stages"].values())
    assert list(project.entries[-1]["stages"]) == ["retrieve", "rerank", "generate"]


def test_speech_and_an_encoder_decoder_are_recorded_and_checked(project):
    project.configure(injected=False)
    shutil.copy(EXAMPLES / "test_speech.py", project.path)
    project.update(*QUICK).assert_outcomes(passed=2)
    project.check(*QUICK)
    speech, text = project.entries
    assert {speech["verdict"], text["verdict"]} <= {"pass", "improved", "inconclusive"}
    assert verdict_when_slowed(speech) == verdict_when_slowed(text) == "regressed"
    assert speech["metrics"]["real_time_factor"]["value"] == pytest.approx(speech["metrics"]["latency_s"]["value"] / 10)
    lengths = [len(entry["measurement"]["processes"][0]["trials"][0]["waits_us"]) for entry in (speech, text)]
    assert lengths[0] == 16
    assert 3 < lengths[1] < 12
    assert text["metrics"]["latency_s"]["verdict"] is not None


@pytest.mark.engine("sentence-transformers")
def test_objects_of_sentence_transformers_are_wrapped_or_loaded(project):
    project.configure(injected=False)
    project.write("""
        EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"

        def test_all(llmperf, llmperf_models):
            from sentence_transformers import CrossEncoder, SentenceTransformer

            sides = {
                "embedder": llmperf_models.wrap(SentenceTransformer(EMBEDDER)),
                "reranker": llmperf_models.wrap(CrossEncoder(RERANKER)),
                "loaded": llmperf_models.load(EMBEDDER, backend="sentence-transformers", context=512),
            }
            llmperf.compare(sides, prompt_tokens=32, batch_size=2)
            for side in ("embedder", "loaded"):
                with pytest.raises(ValueError, match="do not fit the context of 256"):
                    llmperf.measure(sides[side], prompt="word " * 300)
    """)
    project.update(*QUICK).assert_outcomes(passed=1)
    found = [entry["measurement"] for entry in project.entries]
    assert [each["declared"]["task"] for each in found] == ["embed", "rerank", "embed"]
    assert {(each["processes"][0]["prompt_tokens"], each["processes"][0]["items"]) for each in found} == {(64, 2)}
