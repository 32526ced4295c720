"""What a checkpoint of transformers is for, going by its configuration."""

import re
from collections.abc import Mapping
from typing import Any

from transformers.models.auto import modeling_auto

from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.model_spec import Task

USE_A_CALLABLE = "load the model yourself and give measure() a function, such as lambda: model(**inputs)"


def choose(config: Mapping[str, Any], saved_by: str | None = None) -> Task:
    """`saved_by` is the class of sentence-transformers that saved it, which can be built on a model of any class."""
    name, family = class_name(config), config.get("model_type")
    if family in modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES or name.endswith("ForCTC"):
        return "transcribe"
    if name.endswith("ForSequenceClassification"):
        if len(config.get("id2label") or ()) == 1:
            return "rerank"
    elif saved_by == "CrossEncoder":
        return "rerank"
    elif saved_by or name.endswith("EncoderModel"):
        return "embed"
    elif re.search("CausalLM|LMHead|ConditionalGeneration", name):
        return "generate"
    elif "For" not in name and (family not in modeling_auto.MODEL_MAPPING_NAMES or not name):
        return "generate"  # Code of its own, or no class named.
    elif "For" not in name and "vocab_size" in config:
        return "embed"
    raise InputError(
        f"A {name:.60} fits none of the tasks generate, embed, rerank and transcribe. Name the model's task with "
        f"task=, or {USE_A_CALLABLE}."
    )


def class_name(config: Mapping[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""
