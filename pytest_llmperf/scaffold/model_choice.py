"""The model of the first test, checked without fetching its weights."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement

from pytest_llmperf.backends import checkpoints, detection, random_models, registry
from pytest_llmperf.backends.registry import Entry
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.model_spec import ModelSpec, Task

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_STAND_IN = "random:llama-tiny"


@dataclass(frozen=True)
class ChosenModel:
    spec: ModelSpec
    engine: Entry
    task: Task = "generate"
    path: Path | None = None
    """Set for a model that is stored on this machine."""
    note: str | None = None

    @property
    def packages(self) -> list[str]:
        """Those that loading it takes."""
        names = [Requirement(word).name for word in self.engine.install.split()[2:]]
        is_fetched = not (self.path or self.spec.model.startswith(random_models.PREFIX))
        return names + ["huggingface-hub"] * (is_fetched and self.engine.name == "llama-cpp")


def choose(model: str | None, file: str | None) -> ChosenModel:
    if model is not None:
        try:
            return _checked(ModelSpec.from_keywords(model=os.path.expanduser(model), file=file))  # noqa: PTH111
        except OSError as error:
            raise InputError(f"Model {model!r:.80} cannot be read ({error.strerror}). Check the path.") from None
    if file is not None:
        raise InputError("--file picks one GGUF file of a model. Name the MODEL too.")
    transformers, llama_cpp = map(registry.by_name, ("transformers", "llama-cpp"))
    if transformers.missing and not llama_cpp.missing:
        return ChosenModel(ModelSpec(_STAND_IN, backend=llama_cpp.name), llama_cpp)
    transformers.require()
    try:
        checkpoints.read_config(ModelSpec(DEFAULT))
    except InputError:
        note = f"{DEFAULT} cannot be fetched, so the test has {_STAND_IN} in its place."
        return ChosenModel(ModelSpec(_STAND_IN), transformers, note=note)
    return ChosenModel(ModelSpec(DEFAULT), transformers)


def _checked(spec: ModelSpec) -> ChosenModel:
    engine = registry.by_name(detection.choose(spec).backend)
    engine.require()
    if spec.model.startswith(random_models.PREFIX):
        random_models.shape_of(spec.model)
        return ChosenModel(replace(spec, file=None), engine)
    # A link keeps its name, since in the hub's cache only that ends in .gguf.
    path = Path(os.path.abspath(spec.model)) if Path(spec.model).exists() else None  # noqa: PTH100
    if engine.name == "llama-cpp":
        try:
            if not (path and path.is_file()):
                checkpoints.gguf_parts(spec)
        except InputError as error:
            raise InputError(str(error).replace(" file=", " --file=")) from None
        return ChosenModel(spec, engine, path=path)
    config = checkpoints.read_config(spec)
    if engine.tasks == ("generate",):
        return ChosenModel(spec, engine, path=path)
    from pytest_llmperf.backends import tasks  # It imports transformers.

    return ChosenModel(spec, engine, tasks.choose(config, checkpoints.sentence_class(spec)), path)
