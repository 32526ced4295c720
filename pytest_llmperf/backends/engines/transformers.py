"""Hugging Face transformers, and every quantized checkpoint that it loads itself."""

import importlib.util
from collections.abc import Mapping
from typing import Any

import transformers
from packaging.version import Version
from transformers.models.auto import modeling_auto

from pytest_llmperf.backends import checkpoints, tasks
from pytest_llmperf.backends.load_warnings import logged_warnings
from pytest_llmperf.backends.protocol import Engine, TaskEngine
from pytest_llmperf.backends.pytorch import devices, dtypes
from pytest_llmperf.backends.pytorch.encoders import EncoderEngine
from pytest_llmperf.backends.pytorch.engine import GenerateEngine
from pytest_llmperf.backends.pytorch.speech import SpeechEngine
from pytest_llmperf.backends.pytorch.task_engine import TorchTaskEngine
from pytest_llmperf.records.errors import InputError
from pytest_llmperf.records.model_spec import ModelSpec, Task
from pytest_llmperf.records.units import some

# transformers would import this during the first load, and add seconds to its time.
importlib.import_module("transformers.modeling_utils")

# One test must run on both sides of a bump, so either spelling is taken and this release's is passed on.
_DTYPE = "dtype" if Version(transformers.__version__).release >= (4, 56) else "torch_dtype"
_GENERATING = {
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
}
_TASK_ENGINES: dict[Task, type[TorchTaskEngine]] = {
    "embed": EncoderEngine,
    "rerank": EncoderEngine,
    "transcribe": SpeechEngine,
}


def load(spec: ModelSpec) -> Engine | TaskEngine:
    device = devices.choose(spec.device)
    config = checkpoints.read_config(spec)
    saved_by = None if spec.task == "generate" else checkpoints.sentence_class(spec)
    if checkpoints.needs_sentence_transformers(config, saved_by):
        raise InputError(
            f"transformers would leave out this {saved_by:.40}'s head. Use backend='sentence-transformers'."
        )
    task = spec.task or tasks.choose(config, saved_by)
    options = {"trust_remote_code": False, **spec.options}
    # Without "auto", releases before 5 load a 16-bit checkpoint as float32.
    dtype = options.pop("dtype", options.pop("torch_dtype", "auto"))
    options[_DTYPE] = dtypes.resolve(dtype)
    if spec.revision:
        options["revision"] = spec.revision
    if "max_memory" in options:
        options.setdefault("device_map", "auto")
    elif device != "cpu" and importlib.util.find_spec("accelerate"):
        options.setdefault("device_map", {"": device})
    with logged_warnings(spec) as warned:
        model = _from_pretrained(spec, task, config, options)
    if "device_map" not in options and device != "cpu":
        model.to(device)
    if task == "generate":
        return GenerateEngine("transformers", model, tokenizer=spec, context=spec.context, warnings=warned)
    return _TASK_ENGINES[task](task, model, spec, context=spec.context, warnings=warned)


def wrap(model: Any, tokenizer: Any) -> Engine | TaskEngine:
    task: Task = "generate"
    if isinstance(model, transformers.PreTrainedModel):
        task = tasks.choose({**model.config.to_dict(), "architectures": [_library_class(model)]})
    if task == "generate":
        return GenerateEngine("transformers", model, tokenizer=tokenizer)
    return _TASK_ENGINES[task](task, model, tokenizer)


def _library_class(model: Any) -> str:
    """A user's subclass has any name, and so has the class of code that came with a checkpoint."""
    name = next(base.__name__ for base in type(model).__mro__ if base.__module__.startswith("transformers."))
    if not name.endswith(("PreTrainedModel", "Mixin")):
        return name
    return "" if model.can_generate() else type(model).__name__


def _from_pretrained(spec: ModelSpec, task: Task, config: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
    other_way = f"Name the model's own task with task=, or {tasks.USE_A_CALLABLE}."
    try:
        model, report = _class_for(task, config).from_pretrained(spec.model, output_loading_info=True, **options)
    except ValueError as error:
        if not str(error).startswith("Unrecognized configuration class"):
            raise
        raise InputError(f"transformers has no class that can {task} with this model. {other_way}") from None
    # A quantizer names its tensors in its own way, and an embedder leaves the pooler unused.
    own = () if config.get("quantization_config") else (name for name, _ in model.named_parameters())
    unused = ("pooler.",) if task == "embed" else ()
    if missing := sorted(name for name in {*report["missing_keys"]}.intersection(own) if not name.startswith(unused)):
        raise InputError(
            f"The checkpoint lacks weights that a {type(model).__name__} needs to {task}: {some(missing)}. {other_way}"
        )
    return model


def _class_for(task: Task, config: Mapping[str, Any]) -> Any:
    name = tasks.class_name(config)
    classes = {
        "generate": _generating_class(config),
        "embed": name if name.endswith("EncoderModel") and hasattr(transformers, name) else "AutoModel",
        "rerank": "AutoModelForSequenceClassification",
        "transcribe": "AutoModelForCTC" if name.endswith("ForCTC") else "AutoModelForSpeechSeq2Seq",
    }
    return getattr(transformers, classes[task])


def _generating_class(config: Mapping[str, Any]) -> str:
    """Models that also take images or audio generate from text alone, but are listed under classes of their own."""
    usual = "AutoModelForSeq2SeqLM" if config.get("is_encoder_decoder") else "AutoModelForCausalLM"
    knowing = (
        name
        for name in (usual, *_GENERATING)
        if config.get("model_type") in getattr(modeling_auto, _GENERATING[name], ())
    )
    return next(knowing, usual)
