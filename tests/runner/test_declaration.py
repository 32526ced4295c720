import json
from pathlib import Path

import pytest

from pytest_llmperf.measure import declaration
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.model_spec import ModelSpec
from pytest_llmperf.records.workload import Workload


def declared(root="/project", workload=None, **load):
    spec = ModelSpec.from_keywords(**{"model": "org/model"} | load)
    return declaration.of_model(spec, Workload.from_keywords(workload or {}), Path(root))


def test_spelling_out_a_default_changes_nothing():
    assert declared(workload={"prompt_tokens": [512], "new_tokens": 64, "batch_size": 1}, options={}) == declared()
    assert declared() == {"model": "org/model", "prompt_tokens": 512, "new_tokens": 64}


def test_a_path_is_the_same_in_every_checkout():
    assert declared("/a", model=Path("/a/models/chat")) == declared("/b", model="/b/models/chat")
    assert declared(model="/home/someone/chat")["model"] == "chat"


def test_no_secret_or_text_is_kept_and_a_change_of_text_is_seen():
    options = {"token": "hf_secret", "headers": {"X-Api-Key": "secret"}, "url": "http://me:secret@localhost/v1"}
    first, second = (declared(options=options, workload={"prompt": f"secret {n}"}) for n in (1, 2))
    assert "secret" not in json.dumps(first)
    assert first["prompt"] != second["prompt"]


def test_an_object_is_declared_without_its_address():
    assert declared(options={"config": object()})["options"] == {"config": {"class": "object"}}


def test_differences_reach_into_the_options():
    old, new = declared(options={"fuse_layers": True}), declared(options={"fuse_layers": False}, revision="v2")
    assert declaration.differences(old, new) == ["options.fuse_layers True -> False", "revision unset -> v2"]


def test_options_that_contain_themselves_are_refused():
    options = {}
    options["again"] = options
    with pytest.raises(InputError, match="nested 32 deep"):
        declared(options=options)
