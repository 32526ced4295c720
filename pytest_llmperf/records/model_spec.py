"""A model as the user asked for it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

from pytest_llmperf.records.errors import InputError, unknown_name
from pytest_llmperf.records.limits import MAX_PROMPT_TOKENS, whole_number

Task = Literal["generate", "embed", "rerank", "transcribe"]


@dataclass(frozen=True)
class ModelSpec:
    """The arguments of `llmperf_models.load()`."""

    model: str
    backend: str | None = None
    device: str | None = None
    revision: str | None = None
    file: str | None = None
    tokenizer: Any = None
    context: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    task: Task | None = None

    @classmethod
    def from_keywords(cls, **keywords: Any) -> "ModelSpec":
        given = {name: value for name, value in keywords.items() if value is not None}
        for name, value in given.items():
            if isinstance(value, os.PathLike) or (name == "device" and type(value).__name__ == "device"):
                given[name] = str(value)
        if not isinstance(given.get("model"), str) or not given["model"].strip():
            raise InputError(
                f"model must be a hub id, a path or a name such as 'random:llama-tiny', not "
                f"{keywords.get('model')!r:.60}. For a model object of your own, use llmperf_models.wrap()."
            )
        for name in ("backend", "device", "revision", "file"):
            if not isinstance(given.get(name, ""), str):
                raise InputError(f"{name} must be a string, not {given[name]!r:.60}.")
        if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", given.get("device", "cpu")):
            raise InputError(f"device must be 'cpu', 'cuda', 'cuda:N' or 'mps', not {given['device']!r:.60}.")
        if not isinstance(given.get("options", {}), Mapping):
            raise InputError("options must be a dict of the engine's own keywords.")
        if given.get("task", "generate") not in get_args(Task):
            raise unknown_name("task", str(given["task"]), get_args(Task))
        if "context" in given:
            given["context"] = whole_number("context", given["context"], most=MAX_PROMPT_TOKENS)
        return cls(**given)


LOAD_KEYWORDS = tuple(each.name for each in fields(ModelSpec))
