"""The demo's choice of model. A folder with the model's name stands in for a hub that gives files and lists none."""

import json

import demo
import pytest

from pytest_llmperf.backends import random_models

pytestmark = pytest.mark.engine("transformers")


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / demo.MODEL).parent.mkdir()
    return tmp_path / demo.MODEL


def test_it_edits_a_copy_of_the_model_that_from_pretrained_gives(source, tmp_path):
    source.symlink_to(random_models.checkpoint("random:llama-tiny", "dense", print))
    before, project = (source / "config.json").read_bytes(), tmp_path / "project"
    copy = project / demo.fetch_model(project)
    demo.edit_configs(project, use_cache=False)
    assert {"model.safetensors", "tokenizer.json"} <= {path.name for path in copy.iterdir()}
    assert json.loads((copy / "config.json").read_text())["use_cache"] is False
    assert (source / "config.json").read_bytes() == before


def test_a_random_model_stands_in_for_one_that_cannot_be_had(source, tmp_path, capsys):
    source.mkdir()
    assert demo.fetch_model(tmp_path) == "random:llama-tiny"
    assert "cannot be fetched" in capsys.readouterr().out
